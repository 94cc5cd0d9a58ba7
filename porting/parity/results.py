"""What each side computes, in the author's names and padded shapes."""

from typing import NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]

WARMUP_FRAMES = 4
ROLLOUT_STEPS = 8
UPDATES = 3
# Our name and the author's for each term of the loss.
LOSSES = {
    "position_free": "pos_before_icp",
    "position_rigid": "pos_after_icp",
    "acceleration_free": "accel_before_icp",
    "acceleration_rigid": "accel_after_icp",
    "loss": "loss",
}


class Updates(NamedTuple):
    """Each update is an epoch of its own, so that the learning rate moves."""

    losses: np.ndarray  # [updates, terms]
    gradient_norms: np.ndarray  # [updates], before clipping
    learning_rates: np.ndarray  # [updates]
    first_gradient: Arrays
    # These two hold the change since the start.
    weights: Arrays
    ema: Arrays


class Results(NamedTuple):
    stages: Arrays  # [scenes, steps, ...], from the true frames
    rollout: Arrays
    updates: Updates
