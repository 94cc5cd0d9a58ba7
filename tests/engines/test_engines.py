"""Real Newton, against PyBullet and against what the product of two coefficients predicts."""

import dataclasses

import numpy as np
import pytest

from rigidformer_jax.engines import primitives
from rigidformer_jax.engines.bullet import simulate as run_bullet
from rigidformer_jax.engines.newton import simulate as run_newton
from rigidformer_jax.engines.recording import Recording
from rigidformer_jax.geometry.mesh import Mesh, joined

pytest.importorskip("newton")

FRAMES, RATE = 73, 240
METAL, RUBBER = (0.4, 0.3), (0.8, 0.7)
CUBE = primitives.cube()
MESHES = {"cube": CUBE, "posts": joined([Mesh(np.add(CUBE.vertices, [x, 0, 0]), CUBE.faces) for x in (-1.5, 1.5)])}
TILTED = (0.8, 0.2, -0.4, 0.4)
# Bullet adds up to 0.08 to a restitution, by how deep a step leaves the body. From here, one ends on the floor.
GRAZING = 0.55225


def body(lane, material, *, x=0, z=0.502, velocity=(0, 0, 0), mass=1, shape="cube", wxyz=(1, 0, 0, 0), spin=(0, 0, 0)):
    pose = {"positions": (x, 3 * lane, z), "quaternions": wxyz, "velocities": velocity, "angular_velocities": spin}
    return pose | {"shape": shape, "mass": mass, "friction": material[0], "restitution": material[1]}


# Each experiment has a lane of its own, so that one run holds them all.
BODIES = {
    "metal drop": body(0, METAL, z=GRAZING, velocity=(0, 0, -6)),
    "rubber drop": body(1, RUBBER, z=GRAZING, velocity=(0, 0, -6)),
    "metal slide": body(2, METAL, velocity=(3, 0, 0)),
    "rubber slide": body(3, RUBBER, velocity=(3, 0, 0)),
    "rubber hammer": body(-1, RUBBER, z=3, velocity=(4, 0, 0), mass=3),
    "rubber target": body(-1, RUBBER, x=1.1, z=3),
    "metal hammer": body(-2, METAL, z=3, velocity=(4, 0, 0)),
    "mixed target": body(-2, RUBBER, x=1.1, z=3),
    "posts": body(-3, METAL, shape="posts"),
    "between posts": body(-3, METAL, z=1.6, velocity=(0, 0, -2)),
    "spinner": body(4, METAL, z=3, wxyz=TILTED, spin=(1, 2, 3)),
}


def start(names=BODIES):
    columns = {key: np.array([BODIES[name][key] for name in names]) for key in BODIES["posts"]}
    states = {key: columns.pop(key)[None].astype(np.float32) for key in list(columns)[:4]}
    shape = tuple(columns.pop("shape").tolist())
    return Recording(name="lanes", shape=shape, size=np.ones(len(shape)), frame_rate=RATE, **states, **columns)


@pytest.fixture(scope="module")
def newton():
    return run_newton(start(), MESHES, FRAMES)


@pytest.fixture(scope="module")
def bullet():
    pytest.importorskip("pybullet")
    return run_bullet(start(), MESHES, FRAMES)


@pytest.fixture(params=["newton", "bullet"])
def run(request):
    return request.getfixturevalue(request.param)


def path(run, name):
    return run.positions[:, list(BODIES).index(name)].astype(float)


def velocity(run, name):
    return RATE * np.diff(path(run, name), axis=0)


def rebound(run, name):
    rising = velocity(run, name)[:, 2]
    return rising.max() / -rising.min()


@pytest.mark.parametrize(("name", "product"), [("metal drop", 0.3 * 0.5), ("rubber drop", 0.7 * 0.5)])
def test_a_bounce_has_the_product_of_the_restitutions(newton, name, product):
    assert rebound(newton, name) == pytest.approx(product, abs=0.01)


@pytest.mark.parametrize("name", ["metal drop", "rubber drop"])
def test_a_bounce_is_pybullets(newton, bullet, name):
    assert rebound(newton, name) == pytest.approx(rebound(bullet, name), abs=0.01)


@pytest.mark.parametrize(("name", "product"), [("metal slide", 0.4 * 0.3), ("rubber slide", 0.8 * 0.3)])
def test_a_slide_has_the_product_of_the_frictions(run, name, product):
    slowing = -np.polyfit(np.arange(FRAMES - 1) / RATE, velocity(run, name)[:, 0], 1)[0]
    assert slowing / 10 == pytest.approx(product, rel=0.1)


@pytest.mark.parametrize(
    ("hammer", "target", "product"), [("rubber hammer", "rubber target", 0.49), ("metal hammer", "mixed target", 0.21)]
)
def test_two_bodies_part_by_their_own_product_and_keep_their_momentum(newton, hammer, target, product):
    mass, (first, second) = BODIES[hammer]["mass"], (velocity(newton, name)[-1, 0] for name in (hammer, target))
    assert (second - first) / 4 == pytest.approx(product, abs=0.01)
    assert mass * first + second == pytest.approx(mass * 4, rel=0.02)


def test_a_body_collides_by_its_parts_and_not_by_their_hull(run):
    assert path(run, "between posts")[:, 2].min() < 0.6


def test_the_engines_agree_on_single_bodies(newton, bullet):
    # Of a drop only the height: Bullet meets the floor with one corner first, which sends the cube a little aside.
    for name, axes in {"metal drop": 2, "rubber drop": 2, "metal slide": ..., "rubber slide": ...}.items():
        np.testing.assert_allclose(path(newton, name)[:, axes], path(bullet, name)[:, axes], atol=0.02, err_msg=name)
    np.testing.assert_allclose(newton.quaternions[0, -1], TILTED, atol=1e-6)
    np.testing.assert_allclose(newton.quaternions[:, -1], bullet.quaternions[:, -1], atol=1e-3)


@pytest.mark.parametrize("simulate", [run_newton, run_bullet], ids=["newton", "bullet"])
def test_a_scene_runs_in_its_own_environment(simulate):
    pytest.importorskip("pybullet")
    scene = start(["spinner", "rubber slide", "rubber drop"])
    scene = dataclasses.replace(scene, gravity=(0, 0, -5.0), floor_friction=0.6, floor_restitution=0.0)
    velocities = RATE * np.diff(simulate(scene, MESHES, 25).positions.astype(float), axis=0)
    falls, slides, _ = np.polyfit(np.arange(24) / RATE, velocities.reshape(24, -1), 1)[0].reshape(3, 3)
    assert falls[2] == pytest.approx(-5, rel=0.01)
    assert slides[0] == pytest.approx(-5 * 0.6 * 0.8, rel=0.1)
    assert velocities[:, 2, 2].max() < 0.6  # The benchmark's floor would give 2.1 m/s.
