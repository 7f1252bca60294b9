#!/bin/sh
exec wenxin download ernie_4.5_21b_a3b --to="$(dirname -- "$0")/ernie_4.5_21b_a3b_dir" "$@"
