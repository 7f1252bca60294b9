#!/bin/sh
exec wenxin download ernie_m_1.0_base --to="$(dirname -- "$0")/ernie_m_1.0_base_dir" "$@"
