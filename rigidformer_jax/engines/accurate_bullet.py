"""Runs any scene in PyBullet, set up for accuracy and not as the benchmark has it. It is the engine to compare with.

It runs in units in which the bodies' typical size is 1 and gravity is 10, so that Bullet's margins are always alike.
"""

import functools
import itertools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rigidformer_jax.engines.bullet import import_pybullet, silence
from rigidformer_jax.geometry.mesh import format_obj, joined
from rigidformer_jax.geometry.primitives import Box, Capsule, Cylinder, Primitive, Sphere, convex
from rigidformer_jax.geometry.quaternions import IDENTITY, conjugate, product, rotate
from rigidformer_jax.geometry.solid import principal_axes
from rigidformer_jax.scene.body import Body, SizedMesh
from rigidformer_jax.scene.checks import Properties
from rigidformer_jax.scene.environment import NO_CONTROL, Control, Floor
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
_BODY = {"linearDamping": 0, "angularDamping": 0, "contactProcessingThreshold": 0, "maxJointVelocity": 1e5}
_HEAVY = 1e7  # times the heaviest free body: a kinematic body that moves
_FLOOR = (300.0, 300.0, 5.0)  # half its sides


class Run(NamedTuple):
    """As a trajectory of `hybrid` has them, from the scene's last frame on."""

    positions: Float[np.ndarray, "frames bodies 3"]
    quaternions: Float[np.ndarray, "frames bodies 4"]
    velocities: Float[np.ndarray, "frames bodies 3"]
    angular_velocities: Float[np.ndarray, "frames bodies 3"]


def simulate(
    scene: Scene,
    steps: int,
    controls: Control = NO_CONTROL,
    steering: Float[np.ndarray, "steps bodies 2 3"] | None = None,
    *,
    multibody: bool = False,
) -> Run:
    """Continues a scene for `steps` of its time step. The arguments after it are the fields of a `Drive`.

    Args:
        multibody: uses Bullet's slower solver, which keeps an impact's friction within the round cone too.
    """
    steering = np.full((steps, len(scene.bodies), 2, 3), np.nan) if steering is None else steering
    forces, torques = (np.zeros((steps, len(scene.bodies), 3)) if x is None else np.asarray(x, float) for x in controls)
    bullet = import_pybullet()
    with silence():
        client = bullet.connect(bullet.DIRECT)
        try:
            world = _World(
                scene.exact,
                lambda name, *args, **given: getattr(bullet, name)(*args, **given, physicsClientId=client),
                is_steered=np.nan_to_num(steering).any(axis=(0, 2, 3)),
                multibody=multibody,
            )
            frames = [world.read(), *map(world.step, forces, torques, steering)]
        finally:
            bullet.disconnect(client)
    return world.in_si_units(np.array(frames))


class _World:
    """Bullet's frame for a body is that of its principal axes, at its centre of mass."""

    def __init__(
        self, scene: Scene, call: Callable[..., Any], *, is_steered: Bool[np.ndarray, " bodies"], multibody: bool
    ) -> None:
        self._scene, self._call, self._multibody, bodies = scene, call, multibody, scene.bodies
        free = [body for body in bodies if not body.kinematic] or bodies
        self._metre = metre = float(np.median([body.solid.sides.max() for body in free]))
        self._second = second = math.sqrt(10 * metre / (np.linalg.norm(scene.gravity) or 10))
        self._kilogram = max(body.properties.mass for body in free)
        self._substeps = math.ceil(scene.time_step / second * _STEP_RATE - 1e-6)
        self._speeds = np.array([[metre], [1]]) / second  # the units of linear and angular velocity
        gravity, velocities = np.array(scene.gravity) * second**2 / metre, scene.velocities[-1] / self._speeds
        call("setPhysicsEngineParameter", fixedTimeStep=scene.time_step / second / self._substeps, **_SOLVER)
        call("setGravity", *gravity)
        # The handles of what nothing may push.
        fixed: list[int] = []
        moving: list[int] = []
        if scene.floor:
            slab = call("createCollisionShape", import_pybullet().GEOM_BOX, halfExtents=_FLOOR)
            x, y, _ = (scene.centres[-1].mean(axis=0) / metre).round(-2)
            fixed.append(self._add(slab, 0, np.array([x, y, -_FLOOR[2]]), IDENTITY, scene.floor))

        moments, self._axes = principal_axes(np.array([body.solid.spread for body in bodies]))
        self._handles, self._lift = [], np.zeros((len(bodies), 3))
        for index, (body, axes, velocity) in enumerate(zip(bodies, self._axes, velocities, strict=True)):
            mass, inertia = body.properties.mass / self._kilogram, moments[index] / metre**2
            if body.kinematic:
                mass, inertia = _HEAVY * (velocity.any() or is_steered[index]), np.ones(3)
                self._lift[index] = -mass * gravity
            shape = _shape(functools.partial(call, "createCollisionShape"), body, axes, metre, fixed=not mass)
            pose = scene.centres[-1, index] / metre, product(scene.quaternions[-1, index], axes)
            self._handles.append(handle := self._add(shape, mass, *pose, body.properties))
            call("changeDynamics", handle, -1, mass=mass, localInertiaDiagonal=mass * inertia)
            call("resetBaseVelocity", handle, *velocity)
            if body.kinematic:
                (moving if mass else fixed).append(handle)
        for pair in (*itertools.combinations(moving, 2), *itertools.product(moving, fixed)):
            call("setCollisionFilterPair", *pair, -1, -1, enableCollision=False)

    def _add(
        self, shape: int, mass: float, position: np.ndarray, wxyz: np.ndarray, material: Floor | Properties
    ) -> int:
        pose = position, np.roll(wxyz, -1)
        handle = self._call("createMultiBody", mass, shape, -1, *pose, useMaximalCoordinates=not self._multibody)
        self._call(
            "changeDynamics", handle, -1, lateralFriction=material.friction, restitution=material.restitution, **_BODY
        )
        return int(handle)

    def step(
        self,
        forces: Float[np.ndarray, "bodies 3"],
        torques: Float[np.ndarray, "bodies 3"],
        steering: Float[np.ndarray, "bodies 2 3"],
    ) -> list[list[float]]:
        for body in np.flatnonzero(~np.isnan(steering[:, 0, 0])):
            self._call("resetBaseVelocity", self._handles[body], *steering[body] / self._speeds)
        newton, frame = self._kilogram * self._metre / self._second**2, import_pybullet().WORLD_FRAME
        forces, torques = forces / newton + self._lift, torques / (newton * self._metre)
        pushed = [own for own in zip(self._handles, forces, torques, strict=True) if np.any(own[1:])]
        for _ in range(self._substeps):
            for handle, force, torque in pushed:
                centre, _ = self._call("getBasePositionAndOrientation", handle)
                self._call("applyExternalForce", handle, -1, force, centre, frame)
                self._call("applyExternalTorque", handle, -1, torque, frame)
            self._call("stepSimulation")
        return self.read()

    def read(self) -> list[list[float]]:
        names = "getBasePositionAndOrientation", "getBaseVelocity"
        return [[x for name in names for part in self._call(name, own) for x in part] for own in self._handles]

    def in_si_units(self, frames: Float[np.ndarray, "frames bodies 13"]) -> Run:
        centres, xyzw, linear, angular = np.split(frames, [3, 7, 10], axis=-1)
        quaternions = product(np.roll(xyzw, 1, axis=-1), conjugate(self._axes))
        positions = self._scene.origin + self._metre * centres - rotate(self._scene.centres_of_mass, quaternions)
        return Run(positions, quaternions, linear * self._metre / self._second, angular / self._second)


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
