"""Windows of partial views: any sampler's, with each body's mesh replaced by the points that a camera saw of it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.tracks import Sampler, Tracks, Windows
from rigidformer_jax.data.views.observing import NOTHING_SEEN, Observation, Observer, completed
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.terminal import notify


class ViewBank:
    """Some views of every scene. Casting one for each window would take a thousand times as long as its update."""

    def __init__(self, datasets: Sequence[Dataset], completion: Completion | None, *, count: int, seed: int) -> None:
        self.datasets: list[Dataset] = []  # without the scenes in which nothing is ever seen
        by_scene: list[list[Observation]] = []
        for dataset in datasets:
            with naming(dataset.title):
                views = [[view for view in own if len(view.bodies)] for own in Observer(dataset).drawn(count, seed)]
                if not any(views):
                    raise InputError(f"no body is observed. {NOTHING_SEEN}")
            seen = tuple(recording for recording, own in zip(dataset.recordings, views, strict=True) if own)
            if unseen := len(views) - len(seen):
                notify(f"warning: {unseen} scenes of {dataset.title} are left out, since no body of them is observed.")
            self.datasets.append(dataclasses.replace(dataset, recordings=seen))
            by_scene += filter(None, views)

        observations = [view for own in by_scene for view in own]
        observations = observations if completion is None else completed(observations, completion)
        self.tracks = _tracks_of(observations, like=datasets[0])
        # By scene and view: the frame, and each body's number in `tracks` or -1. Spare views repeat a frame.
        self.frames = np.array([np.resize([view.frame for view in own], count) for own in by_scene])
        most = max(recording.num_bodies for dataset in datasets for recording in dataset.recordings)
        self.bodies, first = np.full((len(by_scene), count, most), -1), iter(self.tracks.first_body)
        for table, own in zip(self.bodies, by_scene, strict=True):
            for row, view in zip(table, own, strict=False):
                row[view.bodies] = next(first) + np.arange(len(view.bodies))


def _tracks_of(observations: Sequence[Observation], *, like: Dataset) -> Tracks:
    """Each view as a scene of one frame, whose bodies each have a shape of their own."""
    meshes: dict[str, Mesh] = {}
    scenes = []
    for view in observations:
        shapes = tuple(str(len(meshes) + body) for body in range(len(view.bodies)))
        meshes |= dict(zip(shapes, map(Mesh, view.points), strict=True))  # type: ignore[arg-type]
        scenes.append(dataclasses.replace(view.scene, shape=shapes))
    return Tracks([dataclasses.replace(like, recordings=tuple(scenes), meshes=meshes)], partial=True)


class PartialSampler:
    """Gives each window the view of its scene that is nearest in time. Its bodies are those of the bank's `tracks`."""

    def __init__(self, sampler: Sampler, tracks: Tracks, bank: ViewBank) -> None:
        self._sampler, self._first_body = sampler, tracks.first_body
        self._frames, self._bodies = bank.frames, bank.bodies
        self.batch_size, self.updates_per_epoch = sampler.batch_size, sampler.updates_per_epoch

    def draw(self, update: int) -> Windows:
        windows = self._sampler.draw(update)
        scene, middle = windows.scene, windows.start + windows.stride * ((windows.positions.shape[2] - 2) // 2)
        view = np.abs(self._frames[scene] - middle[:, None]).argmin(axis=1)
        bodies = self._bodies[scene[:, None], view[:, None], windows.bodies - self._first_body[scene, None]]
        return windows._replace(bodies=np.maximum(bodies, 0), present=windows.present & (bodies >= 0))
