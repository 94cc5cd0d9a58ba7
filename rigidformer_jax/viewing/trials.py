"""The viewer page for one scene of an evaluation."""

from collections.abc import Callable
from pathlib import Path

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.protocol import EvalCase, Poses, warmup_for
from rigidformer_jax.evaluation.report import strides_of
from rigidformer_jax.networks.model import Model
from rigidformer_jax.viewing.clip import MODEL, TRUTH, Clip, Track, sized_shapes
from rigidformer_jax.viewing.page import write_page
from rigidformer_jax.viewing.player import Layout


def page_writer(
    model: Model | None, dataset: Dataset, scene: str | None, stride: int | None, layout: Layout
) -> Callable[[Path, EvalCase, Poses], None]:
    """An `on_rollout` for `evaluate` that adds `rollout.html`, by default of the first scene at the smallest stride.

    The page shows the very rollout that is scored. The choice is checked here, before any of that work.
    """
    strides = strides_of(model)
    stride = strides[0] if stride is None else stride
    if stride not in strides:
        raise InputError(f"stride {stride} cannot be shown, since only {', '.join(map(str, strides))} are scored.")
    scored = EvalCase.of(dataset, stride, warmup_for(dataset, strides[0])).recordings
    recording = (scored or dataset.recordings)[0] if scene is None else dataset.recording(scene)
    if recording not in scored:
        raise InputError(f"{recording.name} is too short for a prediction at stride {stride}, so it cannot be shown.")
    place = scored.index(recording)

    def write(folder: Path, trial: EvalCase, predicted: Poses) -> None:
        if trial.stride != stride:
            return

        def track(label: str, poses: Poses) -> Track:
            return Track(label, *(trial.by_scene(each)[place][: trial.last_entries[place] + 1] for each in poses))

        clip = Clip(
            title=f"{recording.name} of {dataset.name}, stride {stride} ({dataset.scope})",
            shapes=sized_shapes(recording, dataset.meshes),
            prediction=track("Free flight" if model is None else MODEL, predicted),
            truth=track(TRUTH, trial.truth),
            warmup_frames=trial.warmup,
            seconds_per_frame=stride / recording.frame_rate,
        )
        write_page(folder / "rollout.html", clip, layout)

    return write
