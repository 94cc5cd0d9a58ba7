"""Times each model through each way that users call it, on a small and a large input, on every device at hand.

    python -m experiments.interfaces --out times.json [--only rollout train] [--models small] [--sizes 4]

Each cell has two processes of its own. `first` is the seconds until the first result with an empty cache, `cached` the
same in the second process, and `steady` those of a later call there. For `train` and `finetune`, that is an update.
A size counts a scene's bodies, or else the scenes of a dataset and the windows of a batch. It needs PyBullet and torch.
"""

import argparse
import contextlib
import functools
import io
import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import rigidformer_jax as rf
from experiments.speed import throws
from experiments.speed.ours import logged_seconds, updating_in_turn, user_scan
from experiments.speed.turns import Job, Result, Turn, median_seconds, report, run_jobs, timed
from experiments.speed.workloads import write_weights
from rigidformer_jax.cli.main import main as command_line
from rigidformer_jax.networks.rigidformer.config import NetworkConfig

MODELS = ("released", "small", "compact", "hybrid")
_RECIPES = {"released": "movi_a", "small": "small", "compact": "compact"}
_STEPS, _GRADIENT_STEPS = 48, 8


class Cell(NamedTuple):
    interface: str
    model: str
    size: int
    folder: Path  # of the inputs

    @property
    def weights(self) -> str:
        return str(self.folder / "released.safetensors") if self.model == "released" else self.model

    def input(self, name: str) -> Path:
        return self.folder / str(self.size) / name


# Each interface prepares its input, and returns the call that is timed. That is given a new path to write to.
Call = Callable[[Path], object]


def _command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        status = command_line(list(map(str, words)))
    if status:
        raise RuntimeError(messages.getvalue())


def _rollout(cell: Cell) -> Call:
    scene, load = throws.scene(cell.size), functools.cache(rf.load)
    return lambda _: rf.rollout(load(cell.weights), scene, 2 + _STEPS)


def _scan(cell: Cell) -> Call:
    scene, load = throws.scene(cell.size), functools.cache(rf.load)
    return lambda _: jax.device_get(user_scan(model := load(cell.weights), *rf.reset(model, scene), _STEPS))


def _gradient(cell: Cell) -> Call:
    scene, load = throws.scene(cell.size), functools.cache(rf.load)

    @jax.grad
    def by_velocity(velocities: jax.Array, model: rf.Model, world: rf.World, state: rf.State) -> jax.Array:
        return jnp.sum(user_scan(model, world, state.replace(velocities=velocities), _GRADIENT_STEPS).positions[-1])

    def call(_: Path) -> object:
        world, state = rf.reset(model := load(cell.weights), scene)
        compiled = jax.jit(by_velocity, compiler_options=model.compiler_options)
        return jax.device_get(compiled(state.velocities, model, world, state))

    return call


def _predict(cell: Cell) -> Call:
    given = cell.input("scene.npz"), "--weights", cell.weights, "--frames", 2 + _STEPS
    return lambda out: _command("predict", *given, "--out", out.with_suffix(".npz"))


def _evaluate(cell: Cell) -> Call:
    given = "--weights", cell.weights, "--data", cell.input("data"), "--split", "test", "--strides", 10, "--no-pybullet"
    return lambda out: _command("evaluate", *given, "--out", out)


def _training(cell: Cell, config: str, *settings: str) -> Callable[..., None]:
    settings += (f"data.dir={cell.input('data')}", f"training.batch_size={cell.size}", "run.log_every=1")
    given = "--config", config, *(f"--config.{each}" for each in settings)
    return lambda out, updates=1: _command("train", *given, "--workdir", out, "--stop-after", updates)


def _train(cell: Cell) -> Call:
    weights = () if cell.model == "released" else ("windows.dataset_weights=(1.0,)",)
    return _training(cell, _RECIPES[cell.model], f"data.name={throws.DATASET}", *weights)


def _finetune(cell: Cell) -> Call:
    return _training(cell, "finetune", f"init_from={cell.weights}")


def _convert(cell: Cell) -> Call:
    def there_and_back(out: Path) -> None:
        _command("convert", cell.weights, out.with_suffix(".pth"))
        _command("convert", out.with_suffix(".pth"), out.with_suffix(".safetensors"))

    return there_and_back


def _import(cell: Cell) -> Call:
    return lambda out: _command("import", cell.input("recordings"), "--dataset", throws.DATASET, "--out", out)


def _scene(cell: Cell) -> Call:
    return lambda _: throws.scene(cell.size, meshes=cell.input("recordings"))


INTERFACES: dict[str, tuple[Callable[[Cell], Call], tuple[str, ...]]] = {
    "rollout": (_rollout, MODELS),
    "scan": (_scan, MODELS),
    "gradient": (_gradient, MODELS),
    "predict": (_predict, MODELS),
    "evaluate": (_evaluate, MODELS),
    "train": (_train, tuple(_RECIPES)),
    "finetune": (_finetune, MODELS),
    "convert": (_convert, ("released", "small")),
    "import": (_import, ("",)),
    "scene": (_scene, ("",)),
}
_ON_THE_HOST = ("convert", "import", "scene")


def measure(cell: Cell, is_cached: bool, turn: Turn) -> Result:
    call: Callable[..., object] = INTERFACES[cell.interface][0](cell)
    with tempfile.TemporaryDirectory() as folder:
        outputs = (Path(folder, str(index)) for index in itertools.count())
        _, waited = timed(lambda: call(next(outputs)))
        if not is_cached:
            return {"first": waited}
        if cell.interface not in ("train", "finetune"):
            turn()
            return {"cached": waited, "steady": median_seconds(lambda: call(next(outputs)), 1)}
        # The log runs behind the updates. Of quick ones, a few are done before the first is logged.
        updates = 40 if jax.default_backend() == "gpu" and cell.model != "hybrid" else 4
        with updating_in_turn(turn):
            call(Path(folder, "0"), 1 + updates)
        return {"cached": waited, "steady": statistics.median(logged_seconds(Path(folder, "0"))[2:])}


def write_inputs(folder: Path, sizes: list[int], turn: Turn) -> Result:
    write_weights(folder / "released.safetensors", NetworkConfig())
    for size in sizes:
        cell = Cell("import", "", size, folder)
        throws.write_recordings(cell.input("recordings"), size)
        rf.save_scene(throws.scene(size), cell.input("scene.npz"))
        _import(cell)(cell.input("data"))
    return {"device": jax.default_backend()}


def _cells(args: argparse.Namespace, devices: list[str], folder: Path) -> Iterator[tuple[str, str, Cell]]:
    for device, interface, size in itertools.product(devices, args.only, args.sizes):
        # What a host does is the same beside any device, and weights have one size.
        if (interface in _ON_THE_HOST and device != devices[0]) or (interface == "convert" and size != args.sizes[0]):
            continue
        for model in INTERFACES[interface][1]:
            if model in ("", *args.models):
                name = ", ".join(filter(None, (interface, model, interface != "convert" and str(size), device)))
                yield name, device, Cell(interface, model, size, folder)


def _results(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Result]]:
    ((name, found),) = run_jobs([Job("inputs", functools.partial(write_inputs, folder, args.sizes))], at_once=1)
    if "error" in found:
        raise SystemExit(found["error"])
    cells = list(_cells(args, args.devices or sorted({"cpu", found["device"]}), folder))
    for first in range(0, len(cells), args.at_once):
        rounds = []
        for is_cached in (False, True):
            jobs = []
            for name, device, cell in cells[first : first + args.at_once]:
                cache = {"RIGIDFORMER_CACHE": str(folder / "caches" / name), "JAX_COMPILATION_CACHE_DIR": None}
                only_cpu = {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
                jobs.append(Job(name, functools.partial(measure, cell, is_cached), cache | only_cpu))
            rounds.append(dict(run_jobs(jobs, at_once=args.at_once)))
        shutil.rmtree(folder / "caches", ignore_errors=True)
        yield from ((name, cold | rounds[1][name]) for name, cold in rounds[0].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="JSON file for the results")
    parser.add_argument("--only", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 40])
    parser.add_argument(
        "--devices", nargs="+", choices=("cpu", "gpu"), help="default: the CPU, and a GPU if there is one"
    )
    parser.add_argument("--at-once", type=int, default=1, help="cells that wait for their first result together")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        report(_results(args, Path(folder)), args.out)


if __name__ == "__main__":
    main()
