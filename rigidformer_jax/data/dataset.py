"""The one reader for datasets, whether downloaded, simulated or imported."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rigidformer_jax.data.manifest import MANIFEST, SCOPES, Manifest, Origin
from rigidformer_jax.data.point_orders import PointOrders, cached_point_orders
from rigidformer_jax.data.splits import SEEDS
from rigidformer_jax.data.tables import read_meshes, read_scenes
from rigidformer_jax.engines.kubasic import path_in_dataset
from rigidformer_jax.engines.recording import PROPERTIES, Recording
from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike
from rigidformer_jax.geometry.farthest import farthest_point_order
from rigidformer_jax.geometry.mesh import Mesh, parse_obj
from rigidformer_jax.geometry.solid import part_labels
from rigidformer_jax.scene.checks import ANCHORS


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """One split of a dataset, in memory. `open_dataset` makes one.

    Attributes:
        recordings: the scenes. Each has a `name`, `positions` [frames, bodies, 3] in m, `quaternions`
            [frames, bodies, 4] as wxyz, its bodies' `shape`, `size`, `mass` in kg, `friction` and `restitution`, and an
            `environment` with gravity in m/s² and the floor's coefficients and height. An imported one also has the
            `velocities`, `angular_velocities`, `forces`, `torques`, `centres_of_mass`, `inertia` and `kinematic` that
            its file states, and None for the others.
        meshes: by the name of the shape, before a body's `size` scales them.
        folder: the one that it was read from.
        is_detailed: whether it was imported with any of those arrays, or with another world than the benchmark's.
    """

    name: str
    split: str
    recordings: tuple[Recording, ...] = dataclasses.field(repr=False)
    meshes: Mapping[str, Mesh] = dataclasses.field(repr=False)
    origin: Origin
    folder: Path | None = None
    is_detailed: bool = False

    @property
    def title(self) -> str:
        return f"the {self.split} split of {self.name}"

    @property
    def frame_rate(self) -> float:
        return self.recordings[0].frame_rate

    @property
    def is_benchmark(self) -> bool:
        """Whether the scenes are the official ones, downloaded or simulated from the true meshes."""
        return self.origin.is_benchmark

    @property
    def is_subset(self) -> bool:
        """Whether this split has fewer scenes than the benchmark's."""
        return self.origin.source != "imported" and len(self.recordings) < len(SEEDS[self.split])

    @property
    def scope(self) -> str:
        """What these scenes are, in a phrase for reports."""
        phrase = SCOPES[self.origin.source]
        if self.is_subset:
            phrase += f"; a subset, {len(self.recordings)} of {len(SEEDS[self.split])} {self.split} scenes"
        return phrase + ("; all splits hold the same scenes" if self.origin.splits_overlap else "")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the poses, properties and meshes, wherever they are stored, and of the rest if detailed."""
        return content_digest(self.recordings, self.meshes, detailed=self.is_detailed)

    @functools.cached_property
    def point_orders(self) -> PointOrders:
        """`point_orders[recording][body]` lists the body's vertices in farthest-point order."""
        return cached_point_orders(self.recordings, self.meshes, self.fingerprint)

    def recording(self, scene_name: str) -> Recording:
        """The scene of this name. Raises `InputError` if the split has none."""
        for recording in self.recordings:
            if recording.name == scene_name:
                return recording
        examples = ", ".join(recording.name for recording in self.recordings[:5])
        raise InputError(f"{self.title} has no scene {scene_name!r}. Its first: {examples}.")

    def window(self, scene_name: str, *, start: int, frames: int, stride: int) -> dict[str, np.ndarray]:
        """Frames `start`, `start + stride`, ... of one scene, as a batch that `rollout` takes.

        Args:
            scene_name: the `name` of one of the `recordings`.
            start: the first frame, counted from 0.
            frames: how many frames the window has.
            stride: how many recorded frames apart they are.

        Returns:
            The author's batch fields, padded to the largest body. Among them are `obj_positions`
            [1, frames, bodies, points, 3] in m, its mask `valid_vtx_mask`, and `phys_params` [1, bodies, 3]: mass in
            kg, friction and restitution. Also `positions` [1, frames, bodies, 3] in m, `quaternions`
            [1, frames, bodies, 4] as wxyz, and `frame_rate` in Hz.

        Raises:
            InputError: if there is no such scene, or the window does not lie within it.
        """
        recording = self.recording(scene_name)
        if not all(isinstance(value, int | np.integer) for value in (start, frames, stride)):
            raise InputError("a window's start, frames and stride are whole numbers.")
        if start < 0 or frames < 1 or stride < 1 or start + (frames - 1) * stride >= recording.num_frames:
            raise InputError(
                f"{scene_name} has frames 0 to {recording.num_frames - 1}, "
                f"so there is no window of {frames} frames with stride {stride} from frame {start}."
            )
        frame_ids = [start + index * stride for index in range(frames)]
        meshes = [self.meshes[shape] for shape in recording.shape]
        bodies, slots = len(meshes), max(len(mesh.vertices) for mesh in meshes)

        points = np.zeros((1 + frames, bodies, slots, 3), dtype=np.float32)
        rank = np.full((bodies, slots), slots, dtype=np.int64)
        anchors = np.empty((bodies, ANCHORS), dtype=np.int64)
        for body, mesh in enumerate(meshes):
            # Not from `point_orders`: one window should not have to wait for the whole split.
            order = farthest_point_order(recording.unscaled_points(body, mesh, [0])[0])
            points[:, body, : len(order)] = recording.world_points(body, mesh, [0, *frame_ids])
            rank[body, order] = np.arange(len(order))
            anchors[body] = order[:ANCHORS]

        fields = {
            "obj_positions": points[1:],
            "ref_obj_positions": points[0],
            "valid_obj_mask": np.ones(bodies, dtype=bool),
            "valid_vtx_mask": np.tile(rank < slots, (frames, 1, 1)),
            "anchor_idx": anchors,
            "anchor_mask": np.ones_like(anchors, dtype=bool),
            "vtx_rank": rank,
            "vtx_part": np.stack([np.pad(part_labels(mesh), (0, slots - len(mesh.vertices))) for mesh in meshes]),
            "phys_params": np.array(recording.properties, np.float32),
            "skip_step_size": np.array(stride, dtype=np.float32),
            "dt": np.array(1, dtype=np.float32),
            "frame_ids": np.array(frame_ids, dtype=np.int32),
            "time_step_id": np.array(start, dtype=np.int64),
            "positions": recording.positions[frame_ids],
            "quaternions": recording.quaternions[frame_ids],
        }
        return {key: value[None] for key, value in fields.items()} | {"frame_rate": np.array(recording.frame_rate)}


def open_dataset(folder: PathLike, name: str | None = None, *, split: str) -> Dataset:
    """Reads one split of a dataset into memory, after verifying its checksums.

    Args:
        folder: one that `prepare` or `import` wrote, or a download of the official dataset.
        name: the dataset, such as "movi_a". It may be left out if the folder holds only one.
        split: "train", "validation" or "test".

    Returns:
        The split's scenes, and the meshes that they use.

    Raises:
        InputError: if the folder lacks that dataset or split, or one of its files is missing or corrupt.
    """
    manifest = Manifest.read(Path(folder).expanduser())
    name = _chosen(manifest, folder, name)
    if split not in manifest.splits(name):
        raise InputError(f"{name} in {folder} has no {split!r} split, only {', '.join(manifest.splits(name))}.")

    paths = [manifest.verified(relative) for relative in manifest.scene_files(name, split)]
    detailed = manifest.is_detailed(name)
    recordings = tuple(recording for path in paths for recording in read_scenes(path, detailed=detailed))
    if not recordings:
        raise InputError(f"the {split} split of {name} in {folder} is empty.")
    if len({recording.frame_rate for recording in recordings}) > 1:
        raise InputError(f"the {split} scenes of {name} in {folder} differ in their frame rate.")

    shapes = sorted({shape for recording in recordings for shape in recording.shape})
    meshes = _meshes(manifest, name, shapes)
    return Dataset(name, split, recordings, meshes, manifest.origin(name), manifest.folder, detailed)


def only_dataset(folder: PathLike) -> str:
    """The name of the one dataset that a folder holds."""
    return _chosen(Manifest.read(Path(folder).expanduser()), folder, None)


def _chosen(manifest: Manifest, folder: PathLike, name: str | None) -> str:
    held = manifest.datasets()
    if not held:
        lacks = "none of the scene files in its" if manifest.configs else "no"
        raise InputError(
            f"{folder} holds no dataset: there is {lacks} {MANIFEST}. `rigidformer-jax prepare` or `import` makes one."
        )
    if name is None and len(held) > 1:
        raise InputError(f"{folder} holds several datasets. Name one of {', '.join(held)}.")
    name = held[0] if name is None else name
    if name not in held:
        raise InputError(f"{folder} does not hold {name}, only {', '.join(held)}.")
    return name


def _meshes(manifest: Manifest, name: str, shapes: Sequence[str]) -> dict[str, Mesh]:
    if manifest.has_only_mesh_files(name):
        return {shape: parse_obj(manifest.verified(path_in_dataset(shape)).read_bytes()) for shape in shapes}
    table = manifest.verified(manifest.mesh_table(name))
    meshes = read_meshes(table)
    if missing := [shape for shape in shapes if shape not in meshes]:
        raise InputError(f"{table} lacks the shapes {', '.join(missing)}, which {name} uses.")
    return {shape: meshes[shape] for shape in shapes}


def available_splits(folder: PathLike, name: str) -> tuple[str, ...]:
    """The splits of `name` that `folder` holds: none, if it does not hold that dataset."""
    return Manifest.read(Path(folder).expanduser()).splits(name)


def content_digest(recordings: Sequence[Recording], meshes: Mapping[str, Mesh], *, detailed: bool = False) -> str:
    """A SHA-256 of all that the model sees of these scenes. It does not depend on how or where they are stored.

    Runs record it, so what it covers must not change. Their `environment` and `details` count only if `detailed`.
    """
    digest = hashlib.sha256(json.dumps({shape: mesh.digest for shape, mesh in sorted(meshes.items())}).encode())
    for recording in recordings:
        header = [recording.name, recording.shape, recording.num_frames, float(recording.frame_rate)]
        digest.update(json.dumps(header).encode())
        for key in PROPERTIES:
            digest.update(np.ascontiguousarray(getattr(recording, key), dtype="<f8").data)
        for track in (recording.positions, recording.quaternions):
            digest.update(np.ascontiguousarray(track, dtype="<f4").data)
        if detailed:
            digest.update(json.dumps(list(recording.details)).encode())
            for values in (np.hstack(recording.environment) + 0.0, *recording.details.values()):
                digest.update(np.ascontiguousarray(values, dtype="<f8").data)
    return digest.hexdigest()
