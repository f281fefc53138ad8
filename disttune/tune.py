"""`python -m disttune.tune`"""

import sys

from disttune.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]], prog="python -m disttune.tune"))
