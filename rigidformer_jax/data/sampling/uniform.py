"""The author's sampler: windows from anywhere in the scenes, each scene as often as it has windows."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Int

from rigidformer_jax.data.sampling.tracks import Tracks, Windows, check_strides, choose
from rigidformer_jax.errors import InputError

_ANGLE_STEP = 5  # degrees


@dataclasses.dataclass(frozen=True)
class UniformSettings:
    """The `windows` section of a config. `configs/movi_a.py` explains each key."""

    frames: int
    strides: tuple[int, ...]
    stride_weights: tuple[float, ...]
    skip_first_frames: int
    rotation_probability: float
    permutation_probability: float

    def __post_init__(self) -> None:
        check_strides(self.strides, self.stride_weights)


class UniformSampler:
    def __init__(self, tracks: Tracks, settings: UniformSettings, *, batch_size: int, seed: int) -> None:
        self._tracks, self._settings, self.batch_size, self._seed = tracks, settings, batch_size, seed
        tracks.check_length(settings.skip_first_frames + (settings.frames - 1) * max(settings.strides) + 1)
        self._appearances = tracks.frames - settings.skip_first_frames - settings.frames + 1
        self.updates_per_epoch = int(self._appearances.sum()) // batch_size
        if self.updates_per_epoch == 0:
            raise InputError(
                f"the dataset has only {self._appearances.sum()} windows. Lower config.training.batch_size."
            )
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled_scenes)

    def _shuffled_scenes(self, epoch: int) -> Int[np.ndarray, " samples"]:
        scenes = np.repeat(np.arange(len(self._tracks.frames)), self._appearances)
        return np.random.default_rng([self._seed, 0, epoch]).permutation(scenes)

    def draw(self, update: int) -> Windows:
        tracks, settings, (epoch, number) = self._tracks, self._settings, divmod(update, self.updates_per_epoch)
        scene = self._epoch(epoch)[number * self.batch_size :][: self.batch_size]
        uniform = np.random.default_rng([self._seed, 1, update]).random((len(scene), 5 + tracks.bodies.max()))
        for_stride, for_start, rotated, for_angle, permuted = uniform.T[:5]
        stride = np.array(settings.strides)[choose(settings.stride_weights, for_stride)]
        choices = tracks.frames[scene] - (settings.frames - 1) * stride - settings.skip_first_frames
        start = settings.skip_first_frames + (for_start * choices).astype(int)
        keys = uniform[:, 5:] * (permuted < settings.permutation_probability)[:, None]
        degrees = _ANGLE_STEP * (1 + np.floor(for_angle * (360 // _ANGLE_STEP - 1)))
        windows = tracks.windows(scene, start, stride, frames=settings.frames, keys=keys)
        return windows._replace(angle=np.radians(degrees) * (rotated < settings.rotation_probability))
