"""Times the author's code: float32 rollouts with its CUDA graph, and bfloat16 updates with `torch.compile`."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import rigidformer_jax as rf
from experiments.speed.turns import Result, Turn, keep_to_two_cores, median_seconds
from experiments.speed.workloads import WARMUP, Workload
from porting.author import Author, author_batch, author_code
from porting.keys import state_of
from porting.parity.scenes import author_fields
from porting.settings import author_config
from rigidformer_jax.scene.batch import as_batch

_SLOTS = 16  # as released
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _batch(scenes: Sequence[rf.Scene]) -> dict[str, Any]:
    return author_batch(author_fields(scenes, body_slots=_SLOTS), _DEVICE)


@contextlib.contextmanager
def _model(checkout: Path, weights: Path, *, time_batched: bool = True) -> Iterator[tuple[Author, Any]]:
    network = rf.load(weights).network
    with author_code(checkout, exact=False) as author, contextlib.redirect_stdout(io.StringIO()):
        training = author.recipe()["training"] | {"time_batched_forward": time_batched}
        config = author_config(network.config, (1, 5, 10)) | {"training": training}
        yield author, author.model(config, state_of(network), _DEVICE)  # type: ignore[arg-type]


def _finished(work: Any) -> None:
    work()
    if _DEVICE == "cuda":
        torch.cuda.synchronize()


def _memory() -> Result:
    return {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if _DEVICE == "cuda" else {}


def step_time(workload: Workload, data: Path, weights: Path, checkout: Path, turn: Turn) -> Result:
    """The difference between a longer and a shorter rollout, which leaves out the capture of the graph."""
    os.environ["RIGIDFORMER_CUDA_GRAPH"] = "1"
    scenes = workload.scenes(data)
    short, extra = 6, 10 if len(scenes) > 1 or _DEVICE == "cpu" else 200
    with _model(checkout, weights) as (_, model):
        batch = _batch(scenes)
        turn()

        def seconds(steps: int) -> float:
            return median_seconds(
                lambda: _finished(
                    lambda: model.rollout(batch, WARMUP + steps, return_extras=False, warmup_frames=WARMUP)
                ),
                1,
            )

        seconds(short)
        return {"ms": 1e3 * (seconds(short + extra) - seconds(short)) / extra} | _memory()


def step_time_on_two_cores(workload: Workload, data: Path, weights: Path, checkout: Path, turn: Turn) -> Result:
    keep_to_two_cores()
    torch.set_num_threads(2)
    return step_time(workload, data, weights, checkout, turn)


def update_time(dataset: str, windows: int, data: Path, weights: Path, checkout: Path, turn: Turn) -> Result:
    """On one batch that is already on the device, so without the author's loader and augmentation."""
    scenes = rf.open_dataset(data, dataset, split="train")
    fields = (scenes.window(each.name, start=100, frames=8, stride=5) for each in scenes.recordings[:windows])
    with (
        _model(checkout, weights, time_batched=dataset != "movi_b") as (author, model),
        tempfile.TemporaryDirectory() as folder,
    ):
        batches = [_batch([as_batch(each).scenes[0] for each in fields])] * 5
        for name in author.recipe()["training"]["compile"]["modules"]:
            getattr(model, name).compile(dynamic=False)
        trainer = author.trainer(model, batches, folder, _DEVICE)
        trainer.train_epoch()
        torch.cuda.empty_cache()
        turn()
        return {"ms": 1e3 * median_seconds(lambda: _finished(trainer.train_epoch)) / len(batches)} | _memory()
