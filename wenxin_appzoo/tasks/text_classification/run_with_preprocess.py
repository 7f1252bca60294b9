"""Grid search and cross-validation. The same as `wenxin sweep`."""

import sys

from wenxin_appzoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
