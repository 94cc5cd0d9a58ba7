"""The viewer page, the still and the video of one scene of an evaluation."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.errors import InputError
from rigidformer_jax.evaluation.engine import pybullet_runs
from rigidformer_jax.evaluation.protocol import EvalCase, PoseSequence, is_imported, report_cases, strides_of, view_for
from rigidformer_jax.networks.model import Model, View
from rigidformer_jax.viewing.clip import (
    PYBULLET,
    RECORDING,
    SLOW_MOTION,
    TRUTH,
    Clip,
    Cloud,
    Track,
    body_meshes,
    label_of,
)
from rigidformer_jax.viewing.page import TruthLayout, write_page
from rigidformer_jax.viewing.pictures import check_still_frame, find_ffmpeg, write_pictures


def scene_writer(
    model: Model | None,
    dataset: Dataset,
    scene: str | None,
    stride: int | None,
    *,
    view: View | None,
    strides: Sequence[int] | None,
    pybullet: bool,
    layout: TruthLayout | None,
    still: bool,
    video: bool,
    still_frame: int | None,
) -> Callable[[Path, EvalCase, PoseSequence], None]:
    """An `on_rollout` for `evaluate` that adds `rollout.html` if there is a `layout`, `frame.png` and `rollout.mp4`.

    They show the very rollout that is scored, by default of the first scene at the smallest stride, and number its
    frames as the report does. The choice is checked here, before any of that work. `view`, `strides` and
    `pybullet` are those that `evaluate` is given.
    """
    strides, view = strides_of(model, dataset, strides), view_for(model, view)
    stride = strides[0] if stride is None else stride
    if stride not in strides:
        raise InputError(f"stride {stride} cannot be shown, since only {', '.join(map(str, strides))} are scored.")
    shown = next((case for case in report_cases(model, dataset, strides, view) if case.stride == stride), None)
    scored = shown.recordings if shown else ()
    recording = (scored or dataset.recordings)[0] if scene is None else dataset.recording(scene)
    if shown is None or recording not in scored:
        raise InputError(f"{recording.name} is too short for a prediction at stride {stride}, so it cannot be shown.")
    check_still_frame(still_frame, int(shown.last_steps[scored.index(recording)]) + 1, stride)
    if video:
        find_ffmpeg()

    def write(folder: Path, case: EvalCase, predicted: PoseSequence) -> None:
        if case.stride != stride:
            return
        names = [each.name for each in case.recordings]
        if recording.name not in (each.name for each in (case.whole or case).recordings):
            raise InputError(f"no body of {recording.name} is observed. Show another scene, such as {names[0]}.")
        if recording.name not in names:
            return
        index, clouds = names.index(recording.name), []
        if case.observations:
            seen = case.observations[index]
            clouds = [
                Cloud(size * xyz, new)
                for size, xyz, new in zip(seen.scene.size, seen.points, seen.predicted, strict=True)
            ]
        floor, engine = recording.floor.height, None
        if pybullet and is_imported(dataset) and view == "full":
            with contextlib.suppress(InputError):  # The report says why it is left out.
                poses = pybullet_runs([recording], dataset.meshes)[recording]
                engine = Track(PYBULLET, *(track[::stride] for track in poses)).above(floor)
        clip = Clip(
            title=f"{recording.name} of {dataset.name}, stride {stride} ({dataset.scope})",
            shapes=body_meshes(case.recordings[index], dataset.meshes),
            prediction=Track(label_of(model), *case.of_scene(predicted, index)).above(floor),
            truth=Track(RECORDING if is_imported(dataset) else TRUTH, *case.of_scene(case.truth, index)).above(floor),
            engine=engine,
            warmup_frames=case.warmup,
            seconds_per_frame=stride / recording.frame_rate,
            slow_motion=1 if is_imported(dataset) else SLOW_MOTION,
            frame_step=stride,
            clouds=tuple(clouds),
        )
        if layout:
            write_page(folder / "rollout.html", clip, layout)
        if still or video:
            paths = folder / "frame.png" if still else None, folder / "rollout.mp4" if video else None
            write_pictures(clip, *paths, still_frame)

    return write
