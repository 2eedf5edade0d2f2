"""`python -m netkiln` is the command `netkiln`."""

import sys

from netkiln.cli import main

if __name__ == "__main__":
    sys.exit(main())
