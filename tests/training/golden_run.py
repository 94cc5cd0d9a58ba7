"""The golden three updates, on however many devices and processes JAX has. Also a program, for the latter."""

import dataclasses
import sys

import jax
import numpy as np
import optax

from porting.keys import to_ours, to_theirs
from porting.stages import GivenWindows
from rigidformer_jax import presets
from rigidformer_jax.dynamics.advance import advance
from rigidformer_jax.networks.network import Mode
from rigidformer_jax.networks.rigidformer.network import integrate
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.training.devices import Devices, join_hosts
from rigidformer_jax.training.recipe import make_trainer
from rigidformer_jax.world.capacity import Capacity
from tests import golden

GOLDEN = golden.arrays("train_small")
TERMS = ("position_free", "position_rigid", "acceleration_free", "acceleration_rigid", "loss")
# For one body and step, this ReLU's input is -4e-7, among others of about 1. The author's is off there. Rounding, which
# differs by processor and by the number of devices, can turn it on, and that moves the encoder's gradients by 5e-3.
_ON_THE_KINK, _NUDGE = ("encoder.pooled_hidden.bias", 64), 1e-5


def trainer():
    config = presets.movi_a()
    config.training.update(precision="highest", dropout=0.0)
    config.optimizer.update(clip_norm=float(GOLDEN["clip"]))
    config.model.update(dataclasses.asdict(golden.CONFIGS["small"]))
    return make_trainer(config, updates_per_epoch=1)


def windows_of(scenes, capacity=None):
    return jax.tree.map(np.asarray, GivenWindows.of(as_batch(scenes), capacity)[0])


def stepped(acceleration, world, states):
    """The steps from all states but the last, of a network that predicts these accelerations."""

    class Given:
        scale = None

        def __call__(self, world, context, state, mode):
            return integrate(world, state, acceleration)

    return advance(Given(), world, None, states.at(slice(-1)), Mode())


def shards(count):
    """The golden batch, whose scenes have 2, 3, 5 and 4 bodies, in `count` consecutive shards."""
    scenes = as_batch(GOLDEN).scenes
    capacity = Capacity(1, -(-4 // count), 14, 0, 1, 4, 0).aligned()
    return [windows_of([scenes[i] for i in part], capacity) for part in np.array_split(range(4), count)]


def run(trainer):
    """The losses and norms of three updates, the first gradient, and the state after them."""
    devices = Devices(trainer)
    weights = to_ours(golden.recipe_state("small"), golden.CONFIGS["small"])
    state, batch = devices.start(_nudged(weights, -_NUDGE)), shards(devices.count)
    update = devices.compile(devices.lower(batch[0]))
    windows = devices.shard([batch[index] for index in devices.local])
    metrics = []
    for _ in range(3):
        state, report = update(state, windows, devices.shard([np.int32(0)] * len(devices.local)))
        metrics.append(devices.read(report).metrics)
        if len(metrics) == 1:
            first_gradient = _gradient_in(jax.device_get(devices.local_copy(state.optimizer)), metrics[0])
    state = jax.device_get(devices.local_copy(state))
    return (
        metrics,
        first_gradient,
        state._replace(weights=_nudged(state.weights, _NUDGE), ema=_nudged(state.ema, _NUDGE)),
    )


def _nudged(weights, change):
    name, unit = _ON_THE_KINK
    bias = np.array(weights[name])
    bias[unit] += change
    return weights | {name: bias}


def _gradient_in(optimizer, metrics):
    """After one update, Adam's first moment is a tenth of the clipped gradient."""
    scale = 10 * max(1, metrics["gradient_norm"] / GOLDEN["clip"])
    moments = [group for _, group in optax.tree.get_all_with_path(optimizer, "mu")]
    return {name: scale * x for group in moments for name, x in group.items() if isinstance(x, np.ndarray)}


def samples(tensors):
    """For each of the author's tensors that we have: its number, all our values, its golden columns, ours of those."""
    theirs = to_theirs(tensors)
    for number, name in enumerate(GOLDEN["names"]):
        if name in theirs:
            columns = slice(*GOLDEN["offset"][number : number + 2])
            yield number, theirs[name], columns, theirs[name].reshape(-1)[GOLDEN["index"][columns]]


def check(metrics, first_gradient, state):
    compared = [entry for entry in samples(first_gradient) if not GOLDEN["exempt"][entry[0]]]
    assert len(compared) == 305
    for number, whole, columns, sampled in compared:
        expected, name = GOLDEN["grad"][0, columns], GOLDEN["names"][number]
        assert np.linalg.norm(sampled - expected) <= 2e-4 * np.linalg.norm(expected), name
        np.testing.assert_allclose(np.linalg.norm(whole), GOLDEN["grad_l2"][0, number], rtol=2e-4, err_msg=name)
    np.testing.assert_allclose([[row[term] for term in TERMS] for row in metrics], GOLDEN["loss"], rtol=2e-5)
    np.testing.assert_allclose([row["gradient_norm"] for row in metrics], GOLDEN["grad_norm"], rtol=2e-5)
    np.testing.assert_allclose([row["learning_rate"] for row in metrics], GOLDEN["lr"][:, 0], rtol=1e-6)
    initial, checked = golden.recipe_state("small"), 0
    for kind, tensors in (("state", state.weights), ("ema", state.ema)):
        for number, whole, columns, sampled in samples(tensors):
            name, expected = GOLDEN["names"][number], GOLDEN[kind][columns]
            if GOLDEN["kind"][number] == 2:
                assert np.linalg.norm(sampled - expected) <= 1e-5 * np.linalg.norm(expected), (kind, name)
            else:
                np.testing.assert_allclose(sampled, expected, rtol=0, atol=1e-6, err_msg=f"{kind} {name}")
            if GOLDEN["kind"][number] in (0, 2) and not GOLDEN["exempt"][number]:
                change = np.linalg.norm(whole.astype(float) - initial[name])
                np.testing.assert_allclose(change, GOLDEN[f"{kind}_change_l2"][number], rtol=0.02, err_msg=name)
            checked += 1
    assert checked == 2 * 340


if __name__ == "__main__":
    if sys.argv[1:]:
        join_hosts(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    metrics, gradient, state = run(trainer())
    check(metrics, gradient, state)
    np.savez("gradient.npz", **gradient)
    print(f"matched on {jax.device_count()} devices in {jax.process_count()} processes")
