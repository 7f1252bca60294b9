#!/bin/sh
exec wenxin download ernie_4.5_vl_424b_a47b_paddle --to="$(dirname -- "$0")/ernie_4.5_vl_424b_a47b_paddle_dir" "$@"
