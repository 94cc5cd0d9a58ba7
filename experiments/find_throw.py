"""Finds the throw that lands a cube on a target, by gradient descent through the rollout.

    python -m experiments.find_throw [--weights W] [--target X Y]

The cube bounces and slides on the way, so the answer is not that of free flight.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import rigidformer_jax as rf
from rigidformer_jax.geometry.primitives import cube

_STRIDE, _STEPS = 10, 24  # one second
_CLOSE_ENOUGH = 0.01


def miss(
    velocity: Float[Array, "2"], model: rf.Model, world: rf.World, state: rf.State, target: Float[Array, "2"]
) -> Float[Array, ""]:
    """How far from the target the cube ends, when thrown with this horizontal velocity."""
    state = state.replace(velocities=state.velocities.at[0, :2].set(velocity))
    state, _ = jax.lax.scan(lambda state, _: (rf.step(model, world, state), None), state, length=_STEPS)
    return jnp.linalg.norm(state.positions[0, :2] - target)


def find_throw(model: rf.Model, target: Float[Array, "2"], *, updates: int = 80) -> tuple[Float[Array, "2"], float]:
    material = {"mass": 1.0, "friction": 0.8, "restitution": 0.3}
    scene = rf.Scene.from_meshes([cube()], size=0.5, positions=[[0, 0, 1]], stride=_STRIDE, **material)  # type: ignore[arg-type]
    start = rf.reset(model, scene)
    measure = jax.jit(jax.value_and_grad(miss), compiler_options=model.compiler_options)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.3, updates), b1=0.5)
    velocity = jnp.array([0.5, 0.5])
    state, tried = optimizer.init(velocity), []
    for _ in range(updates):
        distance, gradient = measure(velocity, model, *start, target)
        print(f"{velocity[0]:6.3f} {velocity[1]:6.3f} m/s misses by {distance:.3f} m")
        tried.append((velocity, float(distance)))
        if distance < _CLOSE_ENOUGH:
            break
        change, state = optimizer.update(gradient, state)
        velocity = velocity + change
    return min(tried, key=lambda attempt: attempt[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", default="compact")
    parser.add_argument("--target", type=float, nargs=2, default=[2.0, 1.0], metavar=("X", "Y"))
    args = parser.parse_args()
    velocity, distance = find_throw(rf.load(args.weights), jnp.array(args.target))
    print(f"best: {velocity[0]:.3f} {velocity[1]:.3f} m/s, which ends {distance:.3f} m from the target")


if __name__ == "__main__":
    main()
