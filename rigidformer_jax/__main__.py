"""`python -m rigidformer_jax COMMAND`."""

import sys

from rigidformer_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
