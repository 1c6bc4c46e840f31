"""`python -m fxsum`."""

import sys

from fxsum.cli import main

if __name__ == "__main__":
    sys.exit(main())
