"""`python -m rigidformer_jax.train`, the same as `rigidformer-jax train`."""

import sys

from rigidformer_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
