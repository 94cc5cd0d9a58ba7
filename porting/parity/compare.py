"""Chooses the weights and scenes, runs both sides, and gathers the report."""

import dataclasses
import importlib.metadata
import math
from pathlib import Path
from typing import Any, cast

import jax

from porting.author import author_code
from porting.checkpoint import SUFFIXES, TorchCheckpoint, as_checkpoint, read_checkpoint
from porting.parity.completion import completion_rows
from porting.parity.ours import run_ours
from porting.parity.results import Rounding, Row, judge, nudged
from porting.parity.scenes import Fields, author_fields, made_scenes
from porting.parity.theirs import run_theirs
from porting.synthetic import SIZES, synthetic_checkpoint
from rigidformer_jax import api
from rigidformer_jax.data.sources.hub import fetch_weights
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.files import PathLike, sha256
from rigidformer_jax.networks.completion.network import Completion
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.scene.checks import check_limit, read_npz

FORMAT_VERSION = 1
_PACKAGES = ("rigidformer-jax", "jax", "torch", "roma")
# The author's code pads every body to the largest, and each side keeps every stage.
_MAX_POINT_SLOTS = 50_000


def compare(
    checkout: PathLike, weights: PathLike | None = None, scene: PathLike | None = None, size: str = "released"
) -> dict[str, Any]:
    """The report, as plain values. `size` is that of the synthetic weights, which stand in for absent `weights`."""
    with author_code(checkout) as author:
        checkpoint = synthetic_checkpoint(SIZES[size]) if weights is None else _checkpoint(weights)
        model, config, state = checkpoint
        if isinstance(model.network, Completion):
            if scene is not None:
                raise InputError("a completion network is compared on built-in views, and takes no --scene.")
            return _report(model, completion_rows(author, checkpoint), author.sources())
        fields = _fields(model, scene)
        ours, *choices = run_ours(cast(RigidFormer, model.network), fields)
        theirs, referees = run_theirs(author, config, state, fields, *choices)
        signs = () if weights is None and scene is None else (1, -1)
        runs = [run_theirs(author, config, nudged(state, sign), nudged(fields, sign), *choices)[0] for sign in signs]
        sources = author.sources()
    rounding = Rounding.of(state, theirs, runs) if runs else Rounding()
    rows = judge(theirs, ours, runs, rounding)
    report = _report(model, rows, sources)
    return report | {
        "passed": report["passed"] and not any(referee.mismatches for referee in referees.values()),
        "scenes": "built in" if scene is None else f"the file with SHA-256 {sha256(scene)}",
        "tolerances": "measured" if runs else "fixed",
        "noisy_gradients": rounding.noisy,
        "nearest": {
            section: {"points": referee.points, "ties": referee.ties, "mismatches": referee.mismatches}
            for section, referee in referees.items()
        },
    }


def _report(model: Model, rows: list[Row], sources: dict[str, str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "passed": not any(row.verdict == "mismatch" for row in rows),
        "weights": model.source,
        "widths": dataclasses.asdict(model.network.config),
        "scenes": "built in",
        "tolerances": "fixed",
        "rows": [_plain(dataclasses.asdict(row)) | {"verdict": row.verdict} for row in rows],
        "noisy_gradients": (),
        "nearest": {},
        "sources": sources,
        # A checkout that is run in place is not among the installed packages.
        "versions": {
            each.name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)
        },
        "jax_device": jax.devices()[0].device_kind,
    }


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def _checkpoint(weights: PathLike) -> TorchCheckpoint:
    """From a `.pth` file the author's side gets the file's own tensors and config, so the converter is tested too."""
    if weights in api.OFFICIAL:
        return read_checkpoint(fetch_weights(str(weights)))
    if Path(weights).suffix in SUFFIXES:
        return read_checkpoint(weights)
    model = api.load(weights)
    with naming(weights):
        return as_checkpoint(model)


def _fields(model: Model, path: PathLike | None) -> Fields:
    if path is None:
        return author_fields(made_scenes(model.strides, model.frame_rate))
    arrays = read_npz(path)
    with naming(path):
        scenes = as_batch(arrays).scenes
        for scene in scenes:
            model.check_timing(scene.stride, scene.frame_rate)
        check_limit(as_batch(scenes).point_mask.size, _MAX_POINT_SLOTS, "point slots (scenes x bodies x points)")
        return author_fields(scenes)
