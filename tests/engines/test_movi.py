import gzip
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rigidformer_jax.engines.kubasic import read_kubasic
from rigidformer_jax.engines.movi import VARIANTS, simulate_scene
from rigidformer_jax.engines.primitives import primitive_objs
from rigidformer_jax.geometry.mesh import parse_obj

HASHES = json.loads((Path(__file__).parents[1] / "golden" / "scene_hashes.json").read_text())


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name, seeds in HASHES.items() for seed in seeds])
def test_trajectories_are_the_benchmarks_bit_for_bit(reference_data, name, seed):
    scene = simulate_scene(VARIANTS[name], read_kubasic(reference_data / "kubasic"), int(seed))
    assert hashlib.sha256(scene.positions.astype("<f4").tobytes()).hexdigest() == HASHES[name][seed]


def test_every_column_equals_a_real_kubric_recording(reference_data):
    recorded = json.loads(gzip.decompress((reference_data / "kubric/movi_a_8_metadata.json.gz").read_bytes()))
    scene = simulate_scene(VARIANTS["movi_a"], read_kubasic(reference_data / "kubasic"), 8)
    for key in ("shape", "material", "size", "mass", "friction", "restitution"):
        assert list(getattr(scene, key)) == [body[key] for body in recorded["instances"]]
    for key in ("positions", "quaternions", "velocities", "angular_velocities"):
        assert getattr(scene, key).swapaxes(0, 1).tolist() == [body[key] for body in recorded["instances"]]


def test_procedural_bodies_start_as_the_benchmarks_do_and_land_on_the_floor():
    objs = primitive_objs()
    scene = simulate_scene(VARIANTS["movi_a"], objs, 8)
    # From HopNet's recording of this scene. A start does not depend on the mesh unless two bodies overlap.
    assert scene.shape == ("cylinder", "sphere", "cube")
    assert scene.mass.tolist() == [2.3567667199999995, 1.5771139999999995, 0.9201729599999998]
    np.testing.assert_array_equal(scene.positions[0, 0], np.float32([-1.629015, 1.3648474, 2.5785503]))
    np.testing.assert_allclose(scene.velocities[1, :, 2], -10 / 240, atol=1e-6)
    for body, shape in enumerate(scene.shape):
        lowest = scene.world_points(body, parse_obj(objs[shape]), range(scene.num_frames))[..., 2].min()
        assert abs(lowest) < 0.02


def test_simulating_prints_nothing_and_loads_no_jax():
    script = """
import sys
import rigidformer_jax.cli.data_commands
from rigidformer_jax.engines import movi, primitives
movi.simulate_scene(movi.VARIANTS["movi_sphere"], primitives.primitive_objs(), 8)
print("jax" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("False\n", "")
