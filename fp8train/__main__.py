"""`python -m fp8train`."""

import sys

from fp8train.cli import main

if __name__ == "__main__":
    sys.exit(main())
