"""Numbers from the author's torch code on synthetic weights, and the tolerances that go with them."""

import functools
import json
from pathlib import Path

import numpy as np

from porting.synthetic import synthetic_state
from rigidformer_jax.networks.rigidformer.config import NetworkConfig

FOLDER = Path(__file__).parent
CONFIGS = {"small": NetworkConfig(48, 2, 3, 40, 20, 120), "full": NetworkConfig()}
CASES = ("mixed", "dense", "ground", "contact", "trace")
TOLERANCES = {
    "accel": 2e-8,
    **dict.fromkeys(("anchors_raw", "anchors_rigid", "anchor_accel_rigid", "lift", "positions"), 5e-6),
    **dict.fromkeys(("rotation", "translation"), 1e-5),
    "rollout_accel": 1e-7,
    "rollout_positions": 1e-4,
}
STAGE_TOLERANCE = 1e-4


@functools.cache
def arrays(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        return dict(file)


def case(file, name):
    """The entries `name/...` of one file, as arrays that a test may change."""
    return {key.split("/")[1]: value.copy() for key, value in arrays(file).items() if key.startswith(f"{name}/")}


def state_dict():
    """The author's 485 keys, with their shapes and whether they are live."""
    return json.loads((FOLDER / "state_dict.json").read_text())


def recipe_state(size):
    """The weights behind the golden numbers, under the author's names."""
    field = {"small": "shape_small", "full": "shape"}[size]
    return synthetic_state({key: entry[field] for key, entry in state_dict().items()})
