"""`python -m scriptoptim`."""

import sys

from scriptoptim._cli import main

if __name__ == "__main__":
    sys.exit(main())
