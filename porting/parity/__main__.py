"""`python -m porting.parity`, the same as `rigidformer-jax parity`."""

import sys

from rigidformer_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["parity", *sys.argv[1:]]))
