"""What a run folder holds, whether a run may continue in it, and its weights."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from rigidformer_jax.errors import InputError, check_format_version, naming
from rigidformer_jax.files import atomic, file_lock
from rigidformer_jax.networks.model import Checksum, Model, NetworkName, read_settings
from rigidformer_jax.networks.rigidformer.config import LAYERS
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from rigidformer_jax.networks.weights import crc32
from rigidformer_jax.training.checkpoints import Checkpoints, Damaged
from rigidformer_jax.world.packed import Scale

FORMAT_VERSION = 1
RECORD = "config.json"
_LOCK = ".lock"
# These say where things are and how often they are written. They do not change what is learned.
_NOT_RECIPE = (
    *("config.name", "config.run.", "scope"),
    *(f"config.data.{key}" for key in ("dir", "source", "limit", "completion")),
)
# A record or a config file may lack these.
DEFAULTS = {"data.view": "full", "data.views_per_scene": 4, "data.completion": "completion", "run.patience": 0}
# In version 0.1.0 the network's kind decided these, and so its records lack them.
_IMPLIED: dict[str, dict[str, Any]] = {
    "released": {"loss": "huber", "windows.sampler": "uniform", "optimizer.factory": "adamw"},
    "compact": {
        **{"loss": "distance", "windows.sampler": "impacts", "optimizer.factory": "muon", "training.dropout": 0.0},
        **{"windows.frames": 3, "windows.moment_weights": [0.45, 0.0, 0.25, 0.3]},
        **{"windows.late_share": 0.0, "windows.rolled_share": 0.0},
        **{"optimizer.hold_share": 0.3, "optimizer.final_share": 0.01},
    },
}


def read_record(path: Path) -> dict[str, Any]:
    """The resolved `config`, the network's `model` settings, the `dataset`'s checksums and its `frame_rate`."""
    try:
        record = json.loads(path.read_bytes())
        with naming(path):
            check_format_version(int(record["format_version"]), FORMAT_VERSION)
        if not record.keys() >= {"config", "model", "dataset", "scope", "frame_rate"}:
            raise KeyError
        record = record if "loss" in record["config"] else _upgraded(record)
        for section, defaults in unflatten_dict(DEFAULTS, sep=".").items():
            record["config"][section] = defaults | record["config"][section]
        if record["model"]["kind"] == RigidFormer.kind:
            for section in (record["model"], record["config"]["model"]):
                section.setdefault("depth", LAYERS)
        return record
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or not that of a run.") from None


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A record of version 0.1.0, with the settings that its run really had."""
    config = flatten_dict(record["config"] | {"model": record["model"]}, sep=".")
    config |= _IMPLIED[config["model.kind"]]
    config |= {"parametrisation": "standard", "training.teacher_forcing": True, "training.freeze_statistics": False}
    if config["data.dir"]:
        config["data.limit"] = 0
    return record | {"config": unflatten_dict(config, sep=".")}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest = Checkpoints(path / "checkpoints")
        self.best = Checkpoints(path / "best")
        self.record = path / RECORD

    def exists(self) -> bool:
        return self.record.exists()

    def description(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {RECORD}.")
        return read_record(self.record)

    def best_update(self) -> int | None:
        return min(self.best.updates(), key=lambda update: self.best.about(update)["score"], default=None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for writing."""
        if self.exists():
            try:
                self.description()
            except InputError as error:
                raise InputError(f"{error} Choose another --workdir.") from None
        elif any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise InputError(f"{self.path} holds files that are not a run's. Choose another --workdir.")
        lock = file_lock(self.path / _LOCK)
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is writing to {self.path}, and holds {lock.lock_file}.") from None
        with held:
            yield

    def check(self, description: Mapping[str, Any]) -> None:
        """Fails if the folder holds a run that differs from these parts of a description."""
        if not self.exists():
            return
        record = self.description()
        old = flatten_dict({part: record.get(part, {}) for part in description}, sep=".")
        new = flatten_dict(json.loads(json.dumps(description)), sep=".")
        if changes := [
            f"{key}: {old.get(key)} -> {new.get(key)}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key) and not key.startswith(_NOT_RECIPE)
        ]:
            own = next(self.path.glob("*.py"), self.record) if record.get("code") else self.record
            raise InputError(
                f"{self.path} holds a run with another recipe or other data ({'; '.join(changes)}). "
                f"Continue it with --config {own}, or choose another --workdir."
            )

    def begin(self, description: Mapping[str, Any], source: "RunFolder", config_file: Path | None = None) -> None:
        """Records a run, and copies what it has done so far if that is in another folder."""
        with atomic(self.record, replace=True) as scratch:
            scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2) + "\n")
        if config_file and not (self.path / config_file.name).exists():
            with atomic(self.path / config_file.name) as scratch:
                shutil.copyfile(config_file, scratch)
        if source is self:
            return
        best, logs = source.best_update(), (source.path / "metrics.jsonl", source.path / "tensorboard")
        # The checkpoint comes last, since it is what makes this folder the one to continue from.
        for path in (
            *logs,
            *([source.best.path(best)] if best is not None else []),
            source.latest.path(source.latest.updates()[-1]),
        ):
            target = self.path / path.absolute().relative_to(source.path.absolute())
            if path.exists() and not target.exists():
                with atomic(target) as scratch:
                    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, scratch)


def scale_in(description: Mapping[str, Any]) -> Scale | None:
    return Scale(**description["scale"]) if description.get("scale") else None


def strides_in(description: Mapping[str, Any]) -> tuple[int, ...]:
    """Those that the run's weights take."""
    return tuple(description.get("finetuning", description["config"]["windows"]).get("strides", ()))


Choice = Literal["latest", "best"] | int  # or an update


def read_model(
    path: Path, weights: Literal["ema", "raw"] = "ema", checkpoint: Choice | None = None, network: NetworkName = None
) -> Model:
    """By default the run's result: its best checkpoint if it is fine-tuning or stops by validation, else its latest."""
    run = RunFolder(path)
    description = run.description()
    config, plan = description["config"], description.get("finetuning", {})
    if checkpoint is None:
        checkpoint = "best" if (plan or config["run"]["patience"]) and run.best.updates() else "latest"
    with naming(path):
        kind, network_config = read_settings(description["model"], network)
    try:
        checkpoints, update = _find(run, checkpoint)
        tensors = checkpoints.restore(update, weights, kind.blank(network_config).tensors())
    except Damaged as error:
        if checkpoint != "best" or (whole := run.latest.newest_whole()) is None:
            raise
        raise Damaged(f"{error} `export --checkpoint {whole}` reads the run's newest whole checkpoint.") from None
    source = f"{weights} weights after {update:,} updates on {description['scope']}"
    if config["data"]["view"] != "full":
        source += f", in {config['data']['view']} views"
    if custom := [name for name in (config["loss"], config["optimizer"]["factory"]) if ":" in name]:
        source += f", with {' and '.join(custom)}"
    start = description.get("started_from") or config.get("init_from")
    source = f"{source}, starting from {start}" if start else source
    return Model(
        kind.of(network_config, jax.device_put(tensors)).at_scale(scale_in(description)),
        strides=strides_in(description),
        frame_rate=description["frame_rate"],
        source=source,
        view=config["data"]["view"],
        checksum=Checksum(source, 0, crc32(tensors, 0)),
    )


def _find(run: RunFolder, checkpoint: Choice) -> tuple[Checkpoints, int]:
    if checkpoint == "best":
        if (best := run.best_update()) is None:
            raise InputError(f"{run.path} has no best checkpoint. It is chosen by validation, which has not run yet.")
        return run.best, best
    if checkpoint == "latest":
        if not run.latest.updates():
            raise InputError(f"{run.path} has no latest checkpoint.")
        return run.latest, run.latest.updates()[-1]
    held = {update: checkpoints for checkpoints in (run.best, run.latest) for update in checkpoints.updates()}
    if checkpoint not in held:
        listed = ", ".join(map(str, sorted(held))) or "none"
        raise InputError(f"{run.path} has no checkpoint of update {checkpoint}. It has: {listed}.")
    return held[checkpoint], checkpoint
