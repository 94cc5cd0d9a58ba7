"""What the training samplers share: all bodies of many recordings in flat lists, so that a batch is a few gathers."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.runs import starts


class Tracks:
    def __init__(self, recordings: Sequence[Recording], *, least_frames: int) -> None:
        self.frames = np.array([recording.num_frames for recording in recordings])
        if self.frames.min() < least_frames:
            shortest = recordings[int(self.frames.argmin())]
            raise InputError(
                f"{shortest.name} has {shortest.num_frames} frames, but a window at the longest "
                f"stride needs {least_frames}. Train on shorter ones, for example with "
                "--config.windows.strides=1 --config.windows.stride_weights=1."
            )
        self.bodies = np.array([recording.num_bodies for recording in recordings])
        self.first_body = starts(self.bodies)
        self.properties = np.concatenate([recording.properties for recording in recordings])
        self._poses = np.concatenate(
            [np.concatenate([r.positions, r.quaternions], -1).swapaxes(0, 1).reshape(-1, 7) for r in recordings]
        )
        self._first_pose = starts(np.repeat(self.frames, self.bodies))

    def poses(self, bodies: Int[np.ndarray, " n"], frames: Int[np.ndarray, "n f"]) -> Float[np.ndarray, "n f 7"]:
        """Position and wxyz."""
        return np.take(self._poses, self._first_pose[bodies, None] + frames, axis=0)


def choose(weights: Sequence[float], uniform: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Turns uniform draws into indices that come up in proportion to `weights`."""
    total = np.cumsum(weights)
    return np.searchsorted(total / total[-1], uniform, side="right")


def check_strides(strides: Sequence[int], weights: Sequence[float]) -> None:
    if not strides or not all(isinstance(stride, int) and stride > 0 for stride in strides):
        raise InputError("windows.strides must list positive whole numbers.")
    if len(weights) != len(strides) or min(weights) <= 0:
        raise InputError("windows.stride_weights must have one positive weight for each of windows.strides.")
