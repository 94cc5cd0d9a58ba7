"""The released network against the numbers of the author's code."""

import jax
import numpy as np
import pytest
from flax import nnx

import rigidformer_jax as rf
from porting.stages import teacher_forced
from rigidformer_jax.networks.model import Flat, compiled_fold
from rigidformer_jax.scene.batch import as_batch
from rigidformer_jax.world.capacity import Capacity
from tests import golden
from tests.models import converted

# Holds each golden case, so that they share one program.
ROOMY = Capacity(groups=1, scenes_per_group=3, slots=14, tiles=16, tiles_per_body=7, partners=9, pairs=64)
SIZES = pytest.mark.parametrize("size", ["small", "full"])


def close(actual, expected, tolerance, name):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


@SIZES
@pytest.mark.parametrize("case", golden.CASES)
def test_teacher_forced_outputs(size, case):
    stages = teacher_forced(converted(size).network, golden.case("inputs", case), capacity=ROOMY)
    expected = golden.case(f"expected_{size}", case)
    for name, tolerance in golden.TOLERANCES.items():
        if not name.startswith("rollout"):
            close(stages[name], expected[name], tolerance, name)


@SIZES
def test_every_stage(size):
    inputs = golden.case("inputs", "trace")
    stages = teacher_forced(converted(size).network, inputs, capacity=ROOMY)
    for name, expected in golden.arrays(f"trace_{size}").items():
        if name.startswith("decoder_layer"):
            # Nothing reads the last layer's registers, so they are not computed.
            if name != "decoder_layer3":
                close(
                    stages[name.replace("decoder", "registers")][:, 0], expected[:, :16], golden.STAGE_TOLERANCE, name
                )
            expected = expected[:, 16:] * inputs["valid_obj_mask"][..., None]
        close(stages[name][:, 0], expected, golden.TOLERANCES.get(name, golden.STAGE_TOLERANCE), name)


@SIZES
@pytest.mark.parametrize("cases", [("mixed", "ground", "contact", "trace"), ("dense",)], ids=["one tile", "many tiles"])
def test_rollouts(size, cases):
    batches = {case: as_batch(golden.case("inputs", case)) for case in cases}
    trajectory = rf.rollout(converted(size), [scene for batch in batches.values() for scene in batch.scenes], 12, 4)
    first = 0
    for case, batch in batches.items():
        expected, rows = golden.case(f"expected_{size}", case), slice(first, first + len(batch.scenes))
        first = rows.stop
        for ours, theirs, our_mask, their_mask in (
            ("obj_positions", "rollout_positions", trajectory.batch.point_mask, batch.point_mask),
            ("anchor_accelerations", "rollout_accel", trajectory["valid_obj_mask"], batch.point_mask.any(axis=-1)),
        ):
            actual = trajectory[ours][rows].swapaxes(0, 1)[:, our_mask[rows]]
            close(actual, expected[theirs].swapaxes(0, 1)[:, their_mask], golden.TOLERANCES[theirs], f"{case} {theirs}")


def test_exact_ties_give_the_authors_distances_and_floor_rule():
    inputs, expected = golden.case("inputs", "ties"), golden.case("expected_small", "ties")["features"]
    for name in ("obj_positions", "valid_vtx_mask"):
        inputs[name] = inputs[name][:, [0, 1, 2, 2, 2, 2, 2, 2]]
    features = teacher_forced(converted().network, inputs, capacity=ROOMY)["features"][:, 0]
    close(np.linalg.norm(features[..., :3], axis=-1), np.linalg.norm(expected[..., :3], axis=-1), 1e-6, "distance")
    close(features[..., 3:], expected[..., 3:], 1e-6, "the other features")
    floor = -inputs["obj_positions"][:, 1] * [0, 0, 1]
    np.testing.assert_array_equal((features[..., :3] == floor).all(axis=-1), (expected[..., :3] == floor).all(axis=-1))


def test_the_full_network_has_only_the_live_parameters():
    assert sum(tensor.size for tensor in converted("full").network.tensors(nnx.Param).values()) == 107_027_076


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="a CPU multiplies in float32")
@pytest.mark.parametrize(
    ("precision", "form", "tolerance"), [("high", "plain", 2e-7), ("high", "split", 2e-7), ("bfloat16", "plain", 1e-4)]
)
def test_faster_precisions_on_a_gpu(precision, form, tolerance):
    network, errors = compiled_fold(Flat.of(converted("full").network), precision, form).unflatten(), []
    for case in golden.CASES:
        stages = teacher_forced(network, golden.case("inputs", case), precision, ROOMY)
        errors.append(np.abs(stages["accel"] - golden.case("expected_full", case)["accel"]).max())
    print(f"{precision}, {form}: accelerations are within {max(errors):.2g}")
    assert max(errors) <= tolerance
