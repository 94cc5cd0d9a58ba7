"""Runs any scene in PyBullet, set up for accuracy and not as the benchmark has it. It is the engine to compare with.

It runs in units in which the bodies' typical size is 1 and gravity is 10, so that Bullet's margins are always alike.
"""

import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.bullet import import_pybullet, silence
from rigidformer_jax.geometry.mesh import format_obj, joined
from rigidformer_jax.geometry.primitives import Box, Capsule, Cylinder, Primitive, Sphere, convex
from rigidformer_jax.geometry.quaternions import conjugate, product, rotate
from rigidformer_jax.geometry.solid import principal_axes
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.scene.environment import Control
from rigidformer_jax.scene.scene import Scene

_STEP_RATE = 1200
_SOLVER = {
    "numSolverIterations": 100,
    "solverResidualThreshold": 0,
    "warmStartingFactor": 0.9,
    "restitutionVelocityThreshold": 0.1,
    "enableFileCaching": False,
    "contactERP": 2e-3,  # The default turns overlap into speed.
}
_HEAVY = 1e7  # times the heaviest free body: a kinematic body that moves
_FLOOR = (300.0, 300.0, 5.0)  # half its sides


class Run(NamedTuple):
    """As a trajectory of `hybrid` has them, from the scene's last frame on."""

    positions: Float[np.ndarray, "frames bodies 3"]
    quaternions: Float[np.ndarray, "frames bodies 4"]
    velocities: Float[np.ndarray, "frames bodies 3"]
    angular_velocities: Float[np.ndarray, "frames bodies 3"]


def simulate(scene: Scene, steps: int, controls: Control | None = None) -> Run:
    """Continues a scene for `steps` of its time step. `controls` are as for `rollout`."""
    scene, bullet = scene.exact, import_pybullet()
    bodies, gravity = scene.bodies, np.array(scene.gravity)
    free = [body for body in bodies if not body.kinematic] or bodies
    metre = float(np.median([body.solid.sides.max() for body in free]))
    second = math.sqrt(10 * metre / (np.linalg.norm(gravity) or 10))
    substeps, velocity = math.ceil(scene.time_step / second * _STEP_RATE - 1e-6), scene.velocities[-1]
    moves = np.array([body.kinematic for body in bodies]) & velocity.any(axis=(1, 2))
    heaviest = max(body.properties.mass for body in free)
    masses = np.array([0 if body.kinematic else body.properties.mass / heaviest for body in bodies]) + _HEAVY * moves
    moments, axes = principal_axes(np.array([body.solid.spread for body in bodies]))
    gravity = gravity * second**2 / metre
    forces, torques = (
        np.zeros((steps, len(bodies), 3)) if x is None else np.array(x, float) for x in controls or Control()
    )
    forces = forces * second**2 / (metre * heaviest) * (masses[:, None] < _HEAVY) - np.outer(_HEAVY * moves, gravity)
    torques = torques * second**2 / (metre**2 * heaviest)

    with silence():
        client = bullet.connect(bullet.DIRECT)

        def call(name: str, *args: Any, **options: Any) -> Any:
            return getattr(bullet, name)(*args, **options, physicsClientId=client)

        def add(
            shape: int, mass: float, position: np.ndarray, friction: float, restitution: float, **options: Any
        ) -> int:
            handle = call("createMultiBody", mass, shape, basePosition=position, useMaximalCoordinates=True, **options)
            material = {
                "lateralFriction": friction,
                "restitution": restitution,
                "linearDamping": 0,
                "angularDamping": 0,
            }
            call("changeDynamics", handle, -1, contactProcessingThreshold=0, **material)
            return int(handle)

        try:
            call("setPhysicsEngineParameter", fixedTimeStep=scene.time_step / second / substeps, **_SOLVER)
            call("setGravity", *gravity)
            if scene.floor:
                slab = call("createCollisionShape", bullet.GEOM_BOX, halfExtents=_FLOOR)
                add(slab, 0, np.array([0, 0, -_FLOOR[2]]), *scene.floor[1:])
            handles = []
            for index, body in enumerate(bodies):
                # Bullet's frame for a body is that of its principal axes, at its centre of mass.
                shape = _shape(
                    functools.partial(call, "createCollisionShape"), body, axes[index], metre, fixed=not masses[index]
                )
                orientation = np.roll(product(scene.quaternions[-1, index], axes[index]), -1)
                handles.append(
                    add(
                        shape,
                        masses[index],
                        scene.centres[-1, index] / metre,
                        *body.properties[1:],
                        baseOrientation=orientation,
                    )
                )
                own = np.ones(3) if body.kinematic else moments[index] / metre**2
                call("changeDynamics", handles[-1], -1, mass=masses[index], localInertiaDiagonal=masses[index] * own)
                call("resetBaseVelocity", handles[-1], velocity[index, 0] * second / metre, velocity[index, 1] * second)

            def read() -> list[list[float]]:
                parts = (
                    (*call("getBasePositionAndOrientation", own), *call("getBaseVelocity", own)) for own in handles
                )
                return [[value for part in own for value in part] for own in parts]

            frames = [read()]
            for force, torque in zip(forces, torques, strict=True):
                pushed = np.flatnonzero(force.any(axis=1) | torque.any(axis=1))
                for _ in range(substeps):
                    for index in pushed:
                        centre = call("getBasePositionAndOrientation", handles[index])[0]
                        call("applyExternalForce", handles[index], -1, force[index], centre, bullet.WORLD_FRAME)
                        call("applyExternalTorque", handles[index], -1, torque[index], bullet.WORLD_FRAME)
                    call("stepSimulation")
                frames.append(read())
        finally:
            call("disconnect")
    centres, xyzw, linear, angular = np.split(np.array(frames), [3, 7, 10], axis=-1)
    quaternions = product(np.roll(xyzw, 1, axis=-1), conjugate(axes))
    positions = scene.origin + metre * centres - rotate(scene.centres_of_mass, quaternions)
    return Run(positions, quaternions, linear * metre / second, angular / second)


def _shape(create: Callable[..., int], body: Body, axes: np.ndarray, metre: float, *, fixed: bool) -> int:
    bullet, form, solid = import_pybullet(), body.form, body.solid

    def local(points: np.ndarray) -> np.ndarray:
        return rotate(points - solid.centre, conjugate(axes)) / metre

    if isinstance(form, Primitive):
        form = form.scaled(1 / metre)
        kind = {
            Box: bullet.GEOM_BOX,
            Sphere: bullet.GEOM_SPHERE,
            Cylinder: bullet.GEOM_CYLINDER,
            Capsule: bullet.GEOM_CAPSULE,
        }
        sizes = {"halfExtents": form.bounds / 2} if isinstance(form, Box) else vars(form)
        frame = {
            "collisionFramePosition": local(np.zeros(3)),
            "collisionFrameOrientation": np.roll(conjugate(axes), -1),
        }
        return create(kind[type(form)], **sizes, **frame)
    if len(solid.parts) == 1:
        return create(bullet.GEOM_MESH, vertices=local(np.unique(solid.parts[0], axis=0)).tolist())
    if fixed and isinstance(form, SizedMesh):
        return create(
            bullet.GEOM_MESH,
            vertices=local(form.size * form.mesh.vertices).tolist(),
            indices=form.mesh.faces.ravel().tolist(),
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "parts.obj")
        path.write_bytes(
            format_obj(joined([convex(local(np.unique(part, axis=0))) for part in solid.parts]), grouped=True)
        )
        return create(bullet.GEOM_MESH, fileName=str(path))
