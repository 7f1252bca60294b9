#!/bin/sh
exec wenxin download xlm_roberta_base --to="$(dirname -- "$0")/xlm_roberta_base_dir" "$@"
