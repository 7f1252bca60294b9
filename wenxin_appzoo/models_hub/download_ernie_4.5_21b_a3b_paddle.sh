#!/bin/sh
exec wenxin download ernie_4.5_21b_a3b_paddle --to="$(dirname -- "$0")/ernie_4.5_21b_a3b_paddle_dir" "$@"
