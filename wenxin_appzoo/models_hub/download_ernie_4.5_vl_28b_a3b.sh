#!/bin/sh
exec wenxin download ernie_4.5_vl_28b_a3b --to="$(dirname -- "$0")/ernie_4.5_vl_28b_a3b_dir" "$@"
