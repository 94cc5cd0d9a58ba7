"""Scenes of free boxes in MJX, as one jitted scan under `vmap`. It needs `pip install mujoco-mjx`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import mujoco
import numpy as np
from jaxtyping import Array, Float
from mujoco import mjx

import rigidformer_jax as rf
from rigidformer_jax.geometry.quaternions import conjugate, rotate


def _model(scene: rf.Scene, seconds: float) -> Any:
    """With MuJoCo's own solver and soft contacts, which have no restitution."""
    spec = mujoco.MjSpec()
    spec.option.timestep, spec.option.gravity = seconds, scene.gravity
    assert scene.floor is not None
    # The floor's priority makes its coefficient count. MuJoCo otherwise takes the larger of two, and not their product.
    sliding = scene.floor.friction * scene.bodies[0].properties.friction
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], friction=[sliding, 0, 0], priority=1)
    for body in scene.bodies:
        assert isinstance(body.form, rf.Box)
        own, (mass, friction, _) = spec.worldbody.add_body(), body.properties
        own.add_freejoint()
        own.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=body.form.bounds / 2, mass=mass, friction=[friction**2, 0, 0])
    return spec.compile()


def rollout(scenes: Sequence[rf.Scene], steps: int, substeps: int) -> Callable[[], Float[np.ndarray, "B steps O 3"]]:
    """The call that gives the positions on the host. The scenes differ only in how their bodies start."""
    model = mjx.put_model(_model(scenes[0], scenes[0].time_step / substeps))
    positions, quaternions, velocities = (
        np.stack([getattr(scene, name)[0] for scene in scenes]) for name in ("positions", "quaternions", "velocities")
    )
    poses = np.concatenate([positions, quaternions], axis=-1)
    # A free joint's angular velocity is in its body's frame.
    speeds = np.concatenate([velocities[:, :, 0], rotate(velocities[:, :, 1], conjugate(quaternions))], axis=-1)

    @jax.jit
    @jax.vmap
    def simulate(pose: Float[Array, "O 7"], speed: Float[Array, "O 6"]) -> Float[Array, "steps O 7"]:
        def step(data: Any, _: None) -> tuple[Any, Array]:
            data = jax.lax.fori_loop(0, substeps, lambda _, data: mjx.step(model, data), data)
            return data, data.qpos.reshape(-1, 7)

        return jax.lax.scan(step, mjx.make_data(model).replace(qpos=pose.ravel(), qvel=speed.ravel()), length=steps)[1]

    return lambda: np.asarray(simulate(poses, speeds))[..., :3]
