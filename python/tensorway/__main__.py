"""`python -m tensorway` is the `tensorway` command."""

import sys

from tensorway.cli import main

if __name__ == "__main__":
    sys.exit(main())
