"""Which windows a batch holds."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from rigidformer_jax.data.sampling.augmentation import LATEST, TOUCH, Collisions, delay, press, roll
from rigidformer_jax.data.sampling.tracks import Tracks, Windows
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.scene.environment import FRAME_RATE
from rigidformer_jax.world.segments import starts

_ANGLE_STEP = 5  # degrees


@dataclasses.dataclass(frozen=True)
class WindowSettings:
    """The `windows` section of a config. `configs/movi_a.py` and `movi_a_fast.py` explain each key."""

    frames: int
    strides: tuple[int, ...]
    stride_weights: tuple[float, ...]

    def __post_init__(self) -> None:
        if not self.strides or min(self.strides) < 1:
            raise InputError("windows.strides must list positive whole numbers.")
        if len(self.stride_weights) != len(self.strides) or min(self.stride_weights) <= 0:
            raise InputError("windows.stride_weights must have one positive weight for each of windows.strides.")


@dataclasses.dataclass(frozen=True)
class UniformSettings(WindowSettings):
    skip_first_frames: int
    rotation_probability: float
    permutation_probability: float


class UniformSampler:
    """The author's: windows from anywhere in the scenes, each scene as often as it has windows."""

    def __init__(self, tracks: Tracks, settings: UniformSettings, *, batch_size: int, seed: int) -> None:
        self._tracks, self._settings, self.batch_size, self._seed = tracks, settings, batch_size, seed
        tracks.check_length(settings.skip_first_frames + (settings.frames - 1) * max(settings.strides) + 1)
        self._appearances = tracks.frames - settings.skip_first_frames - settings.frames + 1
        self.updates_per_epoch = int(self._appearances.sum()) // batch_size
        if self.updates_per_epoch == 0:
            raise InputError(f"the dataset has only {self._appearances.sum()} windows. Lower the batch_size.")
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled_scenes)

    def _shuffled_scenes(self, epoch: int) -> Int[np.ndarray, " samples"]:
        scenes = np.repeat(np.arange(len(self._tracks.frames)), self._appearances)
        return np.random.default_rng([self._seed, 0, epoch]).permutation(scenes)

    def draw(self, update: int) -> Windows:
        tracks, settings, (epoch, number) = self._tracks, self._settings, divmod(update, self.updates_per_epoch)
        scene = self._epoch(epoch)[number * self.batch_size :][: self.batch_size]
        uniform = np.random.default_rng([self._seed, 1, update]).random((len(scene), 5 + tracks.bodies.max()))
        for_stride, for_start, rotated, for_angle, permuted = uniform.T[:5]
        stride = np.array(settings.strides)[_choose(settings.stride_weights, for_stride)]
        choices = tracks.frames[scene] - (settings.frames - 1) * stride - settings.skip_first_frames
        start = settings.skip_first_frames + (for_start * choices).astype(int)
        keys = uniform[:, 5:] * (permuted < settings.permutation_probability)[:, None]
        degrees = _ANGLE_STEP * (1 + np.floor(for_angle * (360 // _ANGLE_STEP - 1)))
        windows = tracks.windows(scene, start, stride, frames=settings.frames, keys=keys)
        return windows._replace(angle=np.radians(degrees) * (rotated < settings.rotation_probability))


_IMPACT = 7e-4 * FRAME_RATE**2  # in m/s², off gravity
# In the benchmark, most bodies are still in the air by then.
_EARLY_SECONDS = 130 / FRAME_RATE
MOMENTS = ("a collision of two bodies", "such a collision early in the scene", "any impact", "any frame")
_MOMENT = np.dtype([("scene", np.int32), ("frame", np.int32), ("pair", np.int32, 2)])  # -1 unless two bodies collide


@dataclasses.dataclass(frozen=True)
class ImpactSettings(WindowSettings):
    dataset_weights: tuple[float, ...]
    moment_weights: tuple[float, ...]
    disturbed_share: float
    late_share: float
    rolled_share: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.dataset_weights) <= 0:
            raise InputError("windows.dataset_weights must be positive.")
        if len(self.moment_weights) != len(MOMENTS) or self.moment_weights[-1] <= 0:
            raise InputError(f"windows.moment_weights needs a weight each for {', '.join(MOMENTS)}; the last above 0.")


class ImpactSampler:
    """Draws mostly from the moments when bodies hit something. The rest of a scene is free flight."""

    def __init__(self, tracks: Tracks, settings: ImpactSettings, *, batch_size: int, seed: int) -> None:
        self._tracks, self._settings, self.batch_size, self._seed = tracks, settings, batch_size, seed
        if len(settings.dataset_weights) != len(tracks.datasets):
            raise InputError("windows.dataset_weights must have one weight for each dataset of data.name.")
        tracks.check_length((settings.frames - 1) * max(settings.strides) + 1)
        self.updates_per_epoch = max(1, int(tracks.frames.sum()) // batch_size)

        radii = np.split(tracks.radius, tracks.first_body[1:])
        moments = [_moments(index, *pair) for index, pair in enumerate(zip(tracks.recordings, radii, strict=True))]
        pools, self._pool_weights = [], []
        ends = np.cumsum([len(dataset.recordings) for dataset in tracks.datasets])
        for dataset, end, weight in zip(tracks.datasets, ends, settings.dataset_weights, strict=True):
            for kind, moment_weight in enumerate(settings.moment_weights):
                pools.append(np.concatenate([each[kind] for each in moments[end - len(dataset.recordings) : end]]))
                self._pool_weights.append(weight * moment_weight * bool(len(pools[-1])))
        self._moments, self._pool_sizes = np.concatenate(pools), np.array([len(pool) for pool in pools])

    def draw(self, update: int) -> Windows:
        tracks, settings, random = self._tracks, self._settings, np.random.default_rng([self._seed, 1, update])
        for_pool, for_moment, for_stride, for_offset, for_angle, mirrored = random.random((self.batch_size, 6)).T
        pool = _choose(self._pool_weights, for_pool)
        moments = self._moments[starts(self._pool_sizes)[pool] + (for_moment * self._pool_sizes[pool]).astype(int)]
        scene, frame, pair = moments["scene"], moments["frame"], moments["pair"]
        stride = np.array(settings.strides)[_choose(settings.stride_weights, for_stride)]
        # The step before a hit, the one that holds it and the one after all have something to teach.
        middle = frame + np.floor(for_offset * (2 * stride + 3)).astype(int) - stride - 1
        start = middle - stride * ((settings.frames - 1) // 2)

        further = np.random.default_rng([self._seed, 2, update])
        for_late, for_roll = further.random((2, self.batch_size))
        collides = (pair[:, 0] >= 0) & (frame >= 2) & (frame + 2 < tracks.frames[scene])
        late, rolled = collides & (for_late < settings.late_share), collides & (for_roll < settings.rolled_share)
        start = np.where(late, frame + 1 + np.floor(for_offset * (LATEST + stride)).astype(int) - stride, start)
        start = np.clip(start, 0, tracks.frames[scene] - 1 - (settings.frames - 1) * stride)

        windows = tracks.windows(scene, start, stride, frames=settings.frames)
        if settings.disturbed_share:
            press(windows, tracks, random, probability=settings.disturbed_share)
        collisions = Collisions(np.arange(self.batch_size), frame, pair)
        for change, chosen in ((delay, late), (roll, rolled)):
            if chosen.any():
                change(windows, tracks, further, collisions.where(chosen))
        return windows._replace(mirror=np.where(mirrored < 0.5, -1, 1), angle=2 * np.pi * for_angle)


def _moments(scene: int, recording: Recording, radius: Float[np.ndarray, " bodies"]) -> list[np.ndarray]:
    """The scene's moments of each kind."""
    centres, rate = recording.positions.astype(np.float64), recording.frame_rate
    jolt = np.linalg.norm(np.diff(centres, 2, axis=0) * rate**2 - np.array(recording.gravity), axis=-1)
    step, body = np.nonzero(jolt > _IMPACT)
    gap = np.linalg.norm(centres[step + 1] - centres[step + 1, body][:, None], axis=-1) - radius - radius[body, None]
    gap = np.where((jolt[step] > TOUCH) & (np.arange(len(radius)) != body[:, None]), gap, np.inf)
    collides = gap.min(axis=1) < 0

    def moments(steps: Int[np.ndarray, " n"], pair: Int[np.ndarray, "n 2"] | int = -1) -> np.ndarray:
        """The first of each step."""
        rows = np.empty(len(steps), _MOMENT)
        rows["scene"], rows["frame"], rows["pair"] = scene, steps + 1, pair
        return rows[np.unique(steps, return_index=True)[1]]

    hits = moments(step[collides], np.column_stack([body, gap.argmin(axis=1)])[collides])
    return [hits, hits[hits["frame"] < _EARLY_SECONDS * rate], moments(step), moments(np.arange(len(jolt)))]


def _choose(weights: Sequence[float], uniform: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Turns uniform draws into indices that come up in proportion to `weights`."""
    total = np.cumsum(weights)
    return np.searchsorted(total / total[-1], uniform, side="right")
