"""`python -m mpsshim`."""

import sys

from mpsshim.cli import main

if __name__ == "__main__":
    sys.exit(main())
