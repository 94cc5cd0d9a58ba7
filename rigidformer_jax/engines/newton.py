"""Simulates scenes in Newton's XPBD solver, with the conventions of the training data.

Those are PyBullet's: a contact's friction and restitution are the products of the two bodies', the centre of mass is
the mesh's origin, and the inertia is that of the bounding box.
"""

import itertools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rigidformer_jax.engines.primitives import convex_parts
from rigidformer_jax.engines.recording import STEP_RATE, VELOCITIES, Recording
from rigidformer_jax.errors import InputError, require
from rigidformer_jax.geometry.mesh import Mesh

_ITERATIONS = 4
# In metres. Bullet keeps this margin around each shape.
_MARGIN = 0.001
_FLOOR = -1  # Newton's body index for static shapes


class _Material(NamedTuple):
    friction: float
    restitution: float

    def against(self, other: "_Material") -> "_Material":
        return _Material(self.friction * other.friction, self.restitution * other.restitution)


def import_newton() -> tuple[ModuleType, ModuleType]:
    """Newton, and Warp, which compiles its kernels."""
    warp = require("warp", extra="newton")
    # Read when Newton's kernels are defined. With their gradients, the first compilation would take minutes.
    warp.config.enable_backward = False
    warp.config.log_level = warp.LOG_WARNING
    return require("newton", extra="newton"), warp


def check(scene: Recording) -> None:
    if stated := [key for key, values in scene.details.items() if key not in VELOCITIES and values.any()]:
        raise InputError(f"Newton is not set up for a recording's {', '.join(stated)}. PyBullet is.")


def simulate(scene: Recording, meshes: Mapping[str, Mesh], frames: int) -> Recording:
    """`frames` frames at the scene's frame rate, on Warp's default device. Frame 0 is the scene's own."""
    check(scene)
    newton, warp = import_newton()
    builder = newton.ModelBuilder(gravity=scene.gravity)
    parts = {shape: convex_parts(meshes, shape) for shape in set(scene.shape)}
    _add_bodies(builder, scene, meshes)
    pairs = _add_colliders(builder, scene, parts)
    model = builder.finalize()
    collisions = newton.CollisionPipeline(
        model, broad_phase="explicit", shape_pairs_filtered=warp.array(pairs, dtype=warp.vec2i)
    )
    solver = newton.solvers.SolverXPBD(model, iterations=_ITERATIONS, enable_restitution=True)

    state, spare, contacts = model.state(), model.state(), collisions.contacts()
    state.body_qd.assign(np.concatenate(scene.initial_velocities(), axis=-1, dtype=np.float32))
    control, steps = model.control(), 2 * math.ceil(STEP_RATE / scene.frame_rate / 2)
    # Replaying one frame's kernel launches saves Python's overhead, which is most of the time.
    with warp.ScopedCapture() as one_frame:
        for _ in range(steps):  # An even number, so that the result is back in `state`.
            collisions.collide(state, contacts)
            solver.step(state, spare, control, contacts, 1 / (steps * scene.frame_rate))
            state, spare = spare, state
    poses = np.empty((frames, scene.num_bodies, 7), np.float32)
    for frame in range(frames):
        if frame:
            warp.capture_launch(one_frame.graph)
        poses[frame] = state.body_q.numpy()
    if not np.isfinite(poses).all():
        raise InputError("Newton's simulation of this scene is not finite. Try PyBullet.")
    return scene.with_poses(poses[..., :3], np.roll(poses[..., 3:], 1, axis=-1))


def _add_bodies(builder: Any, scene: Recording, meshes: Mapping[str, Mesh]) -> None:
    _, warp = import_newton()
    for index, shape in enumerate(scene.shape):
        squares = (scene.size[index] * np.ptp(meshes[shape].vertices, axis=0)) ** 2
        builder.add_body(
            xform=warp.transform(scene.positions[0, index], np.roll(scene.quaternions[0, index], -1)),
            mass=scene.mass[index],
            inertia=warp.mat33(np.diag(scene.mass[index] * (squares.sum() - squares) / 12)),
            lock_inertia=True,
        )


def _add_colliders(builder: Any, scene: Recording, parts: Mapping[str, list[Mesh]]) -> list[tuple[int, int]]:
    """Adds the floor and the bodies' shapes, and returns the pairs of shapes that may touch.

    Newton averages two shapes' coefficients, and no values make every average a product. So a body has one copy of its
    shape for each material that it can meet, which holds the product, and only copies meant for each other are paired.
    """
    newton, _ = import_newton()
    hulls = {
        shape: [newton.Mesh(part.vertices, part.faces.ravel(), compute_inertia=False) for part in each]
        for shape, each in parts.items()
    }
    materials = dict(enumerate(map(_Material, scene.friction, scene.restitution)))
    materials[_FLOOR] = _Material(scene.environment.floor_friction, scene.environment.floor_restitution)
    # A body that starts on the floor would be within the margins, and the push out of them would stop its slide.
    points = (scene.world_points(body, part, [0]) for body, shape in enumerate(scene.shape) for part in parts[shape])
    floor_height = min(scene.floor.height, *(float(own[..., 2].min()) - 2 * _MARGIN for own in points))
    copies: dict[tuple[int, _Material], list[int]] = {}

    def copy_of(body: int, contact: _Material) -> list[int]:
        if (body, contact) not in copies:
            config = builder.ShapeConfig(
                density=0.0, mu=contact.friction, restitution=contact.restitution, margin=_MARGIN, gap=0.01
            )
            copies[body, contact] = (
                [builder.add_ground_plane(height=floor_height, cfg=config)]
                if body == _FLOOR
                else [
                    builder.add_shape_convex_hull(body, mesh=hull, scale=(scene.size[body],) * 3, cfg=config)
                    for hull in hulls[scene.shape[body]]
                ]
            )
        return copies[body, contact]

    pairs: list[tuple[int, int]] = []
    for first, second in itertools.combinations(materials, 2):
        contact = materials[first].against(materials[second])
        pairs += itertools.product(copy_of(first, contact), copy_of(second, contact))
    return pairs
