"""Simulates scenes in PyBullet, set up as Kubric sets it up.

Collisions amplify the last bit of any number, so the order of the calls here is part of the benchmark's definition.
"""

import contextlib
import ctypes
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float

from rigidformer_jax.engines.primitives import convex_parts, slab
from rigidformer_jax.engines.recording import PROPERTIES, STEP_RATE, TRACKS, Environment, Recording
from rigidformer_jax.errors import InputError, require
from rigidformer_jax.geometry.mesh import Mesh, format_obj, joined

_BENCHMARK = Environment()
# Bullet ignores this inertia, and uses that of the shape's bounding box.
_URDF = """<robot name="body"><link name="base">
<inertial><mass value="{mass}"/><inertia ixx="1" ixy="0" ixz="0" iyy="1" iyz="0" izz="1"/></inertial>
<collision><geometry><mesh filename="{mesh}"/></geometry></collision>
</link></robot>"""


def import_pybullet() -> ModuleType:
    with silence():
        return require("pybullet", extra="pybullet")


def simulate(scene: Recording, meshes: Mapping[str, Mesh], frames: int) -> Recording:
    """`frames` frames of a scene like the benchmark's, from its own frame 0. `accurate_bullet` runs any other."""
    frame_rate = int(scene.frame_rate)
    if frame_rate != scene.frame_rate:
        raise InputError(f"PyBullet is run at a whole number of frames a second, not {scene.frame_rate:g}.")
    objs = {shape: format_obj(joined(convex_parts(meshes, shape)), grouped=True) for shape in set(scene.shape)}
    linear, angular = scene.initial_velocities()
    step_rate = frame_rate * math.ceil(STEP_RATE / frame_rate)
    with BulletWorld(objs, floor=format_obj(slab()), step_rate=step_rate, environment=scene.environment) as world:
        for index, shape in enumerate(scene.shape):
            body = world.add_body(shape, scene.size[index], *scene.properties[index])
            world.set_pose(body, scene.positions[0, index], scene.quaternions[0, index])
            world.set_velocity(body, linear[index], angular[index])
        result = world.record(scene.name, frames=frames, frame_rate=frame_rate)
    return scene.with_poses(result.positions, result.quaternions)


class BulletWorld:
    """A context manager. `objs` and `floor` are the bytes of OBJ files, in which each `o` group is one convex part."""

    def __init__(
        self, objs: Mapping[str, bytes], *, floor: bytes, step_rate: int, environment: Environment = _BENCHMARK
    ) -> None:
        self._pybullet = import_pybullet()
        self._objs, self._step_rate, self._environment = objs, step_rate, environment
        self._bodies: dict[int, tuple[str, float, float, float, float]] = {}  # `add_body`'s arguments, by handle
        with silence():
            self._client = self._pybullet.connect(self._pybullet.DIRECT)
        self._call(
            "setPhysicsEngineParameter",
            fixedTimeStep=1.0 / step_rate,
            restitutionVelocityThreshold=0.0,
            warmStartingFactor=0.0,
            contactSlop=0.0,
            useSplitImpulse=True,
            deterministicOverlappingPairs=True,
            enableConeFriction=False,
            enableFileCaching=False,  # The cache outlives the world, and every file here is read once.
        )
        self._call("setGravity", *environment.gravity)
        self._floor = self._load(floor, size=2.0, fixed=True)
        self._change(self._floor, lateralFriction=environment.floor_friction, restitution=environment.floor_restitution)

    def __enter__(self) -> "BulletWorld":
        return self

    def __exit__(self, *exception: object) -> None:
        self._call("disconnect")

    def add_body(self, shape: str, size: float, mass: float, friction: float, restitution: float) -> int:
        body = self._load(self._objs[shape], size=size, fixed=False)
        self._change(body, lateralFriction=friction, mass=mass, restitution=restitution)
        self._bodies[body] = shape, size, mass, friction, restitution
        return body

    def set_pose(self, body: int, position: Float[np.ndarray, " 3"], wxyz: Float[np.ndarray, " 4"]) -> None:
        # Kubric sets a pose in three steps. Each read-back passes through a matrix and changes the last bits.
        self._call("resetBasePositionAndOrientation", body, self._pose(body)[0], np.roll(wxyz, -1).tolist())
        for target in ([0.0, 0.0, 0.0], position.tolist()):
            self._call("resetBasePositionAndOrientation", body, target, self._pose(body)[1])

    def overlaps(self, body: int) -> bool:
        """Whether `body` touches the floor or another body."""
        others = (other for other in (self._floor, *self._bodies) if other != body)
        return any(self._call("getClosestPoints", body, other, distance=0) for other in others)

    def set_velocity(self, body: int, linear: Float[np.ndarray, " 3"], angular: Float[np.ndarray, " 3"]) -> None:
        self._call("resetBaseVelocity", body, linear.tolist(), angular.tolist())

    def record(self, name: str, *, frames: int, frame_rate: int, seed: int | None = None) -> Recording:
        """Runs the simulation. Frame 0 is its present state."""
        steps, remainder = divmod(self._step_rate, frame_rate)
        if remainder:
            raise ValueError(f"{self._step_rate} steps a second do not divide into {frame_rate} frames")
        tracks = {key: np.empty((frames, len(self._bodies), width), np.float32) for key, width in TRACKS.items()}
        with silence():
            for frame in range(frames):
                for _ in range(steps if frame else 0):
                    self._call("stepSimulation")
                for slot, body in enumerate(self._bodies):
                    position, (x, y, z, w) = self._pose(body)
                    state = position, (w, x, y, z), *self._call("getBaseVelocity", body)
                    for track, value in zip(tracks.values(), state, strict=True):
                        track[frame, slot] = value
        shape, *properties = zip(*self._bodies.values(), strict=True)
        columns: dict[str, Any] = dict(zip(PROPERTIES, np.array(properties), strict=True)) | tracks
        columns |= self._environment._asdict()
        return Recording(name=name, shape=shape, frame_rate=frame_rate, step_rate=self._step_rate, seed=seed, **columns)

    def _load(self, obj: bytes, *, size: float, fixed: bool) -> int:
        with tempfile.TemporaryDirectory() as folder, silence():
            urdf = Path(folder, "body.urdf")
            urdf.write_text(_URDF.format(mass=0 if fixed else 1, mesh="body.obj"))
            urdf.with_suffix(".obj").write_bytes(obj)
            try:
                body = self._call(
                    "loadURDF", str(urdf), useFixedBase=fixed, globalScaling=size, useMaximalCoordinates=True
                )
            except self._pybullet.error:
                raise InputError("PyBullet cannot load one of the meshes.") from None
        self._change(body, contactProcessingThreshold=0)
        return body

    def _change(self, body: int, **dynamics: float) -> None:
        for name, value in dynamics.items():
            self._call("changeDynamics", body, -1, **{name: value})

    def _pose(self, body: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self._call("getBasePositionAndOrientation", body)

    def _call(self, function: str, *args: Any, **options: Any) -> Any:
        return getattr(self._pybullet, function)(*args, **options, physicsClientId=self._client)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Discards what C code prints, which `sys.stdout` never sees."""
    sys.stdout.flush()
    sys.stderr.flush()
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere:
            for stream in originals:
                os.dup2(nowhere.fileno(), stream)
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # Or else C's buffer would be printed at exit.
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
