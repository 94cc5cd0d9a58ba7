"""The farthest-point order of every body of a dataset, computed once and kept in the user's cache."""

import collections
import contextlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float32, Int32

from rigidformer_jax.data.workers import parallel_map
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.files import atomic, cache_dir
from rigidformer_jax.geometry.farthest import farthest_point_order
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.terminal import with_progress

PointOrders = tuple[tuple[Int32[np.ndarray, " n"], ...], ...]

FORMAT_VERSION = 1
_POINTS_PER_TASK = 32_768
# Below this many point pairs, which is about two seconds' work, starting workers does not pay.
_PAIRS_FOR_WORKERS = 5e8


def cached_point_orders(recordings: Sequence[Recording], meshes: Mapping[str, Mesh], fingerprint: str) -> PointOrders:
    """`orders[recording][body]`. Ties depend on the pose at frame 0, so bodies of one shape cannot share an order."""
    path = cache_dir() / f"point-orders-v{FORMAT_VERSION}" / f"{fingerprint}.npz"
    try:
        with open(path, "rb") as file:
            flat = np.load(file)["orders"]
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):  # Not cached yet, or its CRC is wrong.
        flat = _compute(recordings, meshes)
        # A full or read-only cache only costs time.
        with contextlib.suppress(OSError), atomic(path, replace=True) as scratch:
            np.savez(scratch, orders=flat)
    lengths = [len(meshes[shape].vertices) for recording in recordings for shape in recording.shape]
    orders = iter(np.split(flat, np.cumsum(lengths)[:-1]))
    return tuple(tuple(next(orders) for _ in recording.shape) for recording in recordings)


def _compute(recordings: Sequence[Recording], meshes: Mapping[str, Mesh]) -> Int32[np.ndarray, " points"]:
    clouds = [
        recording.unscaled_points(body, meshes[shape], [0])[0]
        for recording in recordings
        for body, shape in enumerate(recording.shape)
    ]
    groups = list(_equally_long(clouds))
    tasks = [np.stack([clouds[index] for index in group]) for group in groups]
    if sum(len(cloud) ** 2 for cloud in clouds) > _PAIRS_FOR_WORKERS:
        results = parallel_map(farthest_point_order, tasks, description="Ordering points")
    else:
        results = [farthest_point_order(task) for task in with_progress(tasks, "Ordering points")]
    orders: dict[int, np.ndarray] = {}
    for group, result in zip(groups, results, strict=True):
        orders.update(zip(group, result, strict=True))
    return np.concatenate([orders[index] for index in range(len(clouds))], dtype=np.int32)


def _equally_long(clouds: Sequence[Float32[np.ndarray, "n 3"]]) -> Iterator[list[int]]:
    """Groups of indices whose clouds can be stacked into one task."""
    by_length = collections.defaultdict(list)
    for index, cloud in enumerate(clouds):
        by_length[len(cloud)].append(index)
    for length, indices in by_length.items():
        together = max(1, _POINTS_PER_TASK // length)
        yield from (indices[start : start + together] for start in range(0, len(indices), together))
