"""The largest inputs that are accepted. Larger ones are refused before anything is allocated for them."""

from rigidformer_jax.errors import InputError

MAX_BODIES = 4096
MAX_BODY_POINTS = 32768
MAX_SCENE_POINTS = 262144
MAX_FRAMES = 100000
# Bounds one file's arrays, and one array of a result.
MAX_ARRAY_BYTES = 16 * 2**30


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are past the limit of {limit:,}.")
