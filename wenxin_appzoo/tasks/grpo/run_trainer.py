"""Train, under python or fleetrun. The same as `wenxin train`."""

import sys

from wenxin_appzoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
