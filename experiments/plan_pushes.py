"""Plans pushes that bring a box to a target pose, and replays them in PyBullet.

    python -m experiments.plan_pushes [--target X Y DEGREES]

The cross-entropy method draws plans, and `hybrid` tries them all at once under `jax.vmap`. The replay is open loop: the
finger takes the planned paths, wherever PyBullet's box has gone.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import rigidformer_jax as rf
from rigidformer_jax.engines import accurate_bullet

BOX, FINGER = rf.Box((0.24, 0.16, 0.08)), rf.Sphere(0.02)
HEIGHT = 0.04
PUSHES, STEPS, COASTING, RATE = 3, 22, 3, 20
_STANDOFF, _LONGEST = 0.17, 0.3  # m: the finger's start from the box's centre, and its way
_RADIAN = 0.15  # m of error that a radian of error counts as

Path = Float[Array, "2 3"]  # the finger's start and its velocity


def scene_of(position: np.ndarray, quaternion: np.ndarray, finger: np.ndarray, velocity: np.ndarray) -> rf.Scene:
    start: dict[str, Any] = {
        "positions": [position, finger],
        "quaternions": [quaternion, [1, 0, 0, 0]],
        "velocities": [[0, 0, 0], velocity],
    }
    material: dict[str, Any] = {"mass": 0.5, "friction": [0.8, 0.4], "restitution": 0, "floor": rf.Floor(friction=0.6)}
    return rf.Scene.from_meshes(
        [BOX, FINGER], **start, **material, kinematic=[False, True], gravity=9.81, frame_rate=RATE
    )


def planar(position: Array, quaternion: Array) -> Float[Array, "3"]:
    return jnp.append(position[:2], 2 * jnp.arctan2(quaternion[3], quaternion[0]))


def execute(model: rf.Model, world: rf.World, state: rf.State, plan: Float[Array, "pushes 3"]) -> tuple[Array, Array]:
    """The box's last pose and the finger's paths. A push is a bearing, a sideways offset and a length, from the box."""

    def push(state: rf.State, choice: Float[Array, "3"]) -> tuple[rf.State, Path]:
        bearing = choice[0] + planar(state.positions[0], state.quaternions[0])[2]
        ahead, side = (jnp.array([jnp.cos(angle), jnp.sin(angle), 0]) for angle in (bearing, bearing + np.pi / 2))
        finger = state.positions[0] - _STANDOFF * ahead + 0.08 * jnp.tanh(choice[1]) * side
        velocity = ahead * _LONGEST * jax.nn.sigmoid(choice[2]) * RATE / STEPS

        def advance(state: rf.State, moves: Array) -> tuple[rf.State, None]:
            return rf.step(model, world, state.replace(velocities=state.velocities.at[1].set(moves * velocity))), None

        state = state.replace(positions=state.positions.at[1].set(finger))
        return jax.lax.scan(advance, state, jnp.arange(STEPS + COASTING) < STEPS)[0], jnp.stack([finger, velocity])

    state, paths = jax.lax.scan(push, state, plan)
    return planar(state.positions[0], state.quaternions[0]), paths


def plan_pushes(
    target: np.ndarray, *, samples: int = 64, rounds: int = 12, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The pose that the best plan reaches in `hybrid`, and its paths."""
    model, random = rf.load("hybrid"), np.random.default_rng(seed)
    world, state = rf.reset(model, scene_of(*_start(), np.array([1, 0, HEIGHT]), np.zeros(3)))
    try_all = jax.jit(jax.vmap(execute, (None, None, None, 0)), compiler_options=model.compiler_options)
    mean = np.tile([np.arctan2(target[1], target[0]), 0, 0], (PUSHES, 1))
    deviation, best = np.tile([0.7, 0.7, 1], (PUSHES, 1)), mean
    for _ in range(rounds):
        plans = np.concatenate([best[None], random.normal(mean, deviation, (samples - 1, PUSHES, 3))])
        poses, paths = jax.device_get(try_all(model, world, state, plans))
        order = np.argsort(np.linalg.norm((poses - target) * [1, 1, _RADIAN], axis=1))
        elite = plans[order[: max(2, samples // 8)]]
        mean, deviation, best = elite.mean(axis=0), 0.7 * elite.std(axis=0) + 0.3 * deviation, elite[0]
    return poses[order[0]], paths[order[0]]


def _start() -> tuple[np.ndarray, np.ndarray]:
    return np.array([0, 0, HEIGHT]), np.array([1.0, 0, 0, 0])


def replay(paths: np.ndarray) -> np.ndarray:
    position, quaternion = _start()
    for finger, velocity in paths:
        run = accurate_bullet.simulate(scene_of(position, quaternion, finger, velocity), STEPS)
        position, quaternion = run.positions[-1, 0], run.quaternions[-1, 0]
    return np.asarray(planar(jnp.asarray(position), jnp.asarray(quaternion)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", type=float, nargs=3, default=(0.25, 0.12, 40), metavar=("X", "Y", "DEGREES"))
    target, began = np.array(parser.parse_args().target) * [1, 1, np.pi / 180], time.perf_counter()
    planned, paths = plan_pushes(target)
    print(f"planned {PUSHES} pushes in {time.perf_counter() - began:.0f} s, with compiling")
    for name, pose in (("hybrid", planned), ("PyBullet", replay(paths))):
        distance, angle = np.linalg.norm((pose - target)[:2]), np.degrees(abs(pose - target)[2])
        print(f"{name}: the box ends {1e3 * distance:.1f} mm and {angle:.1f} degrees from the target")


if __name__ == "__main__":
    main()
