"""Predict. The same as `wenxin infer`."""

import sys

from wenxin_appzoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["infer", *sys.argv[1:]]))
