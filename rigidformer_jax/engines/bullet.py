"""A PyBullet world, set up as Kubric sets it up.

Collisions amplify the last bit of any number, so the order of the calls here is part of the benchmark's definition.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from rigidformer_jax.engines.recording import Environment
from rigidformer_jax.errors import InputError, require

_BENCHMARK = Environment()
# Bullet ignores this inertia, and uses that of the shape's bounding box.
_URDF = """<robot name="body"><link name="base">
<inertial><mass value="{mass}"/><inertia ixx="1" ixy="0" ixz="0" iyy="1" iyz="0" izz="1"/></inertial>
<collision><geometry><mesh filename="{mesh}"/></geometry></collision>
</link></robot>"""


class Motion(NamedTuple):
    positions: Float32[np.ndarray, "frames bodies 3"]
    quaternions: Float32[np.ndarray, "frames bodies 4"]  # wxyz
    velocities: Float32[np.ndarray, "frames bodies 3"]
    angular_velocities: Float32[np.ndarray, "frames bodies 3"]


def import_pybullet() -> ModuleType:
    with _silence():
        return require("pybullet", extra="pybullet")


class BulletWorld:
    """A context manager. Shapes are the bytes of OBJ files, in which each `o` group is one convex part."""

    def __init__(self, *, step_rate: int, environment: Environment = _BENCHMARK) -> None:
        self._pybullet = import_pybullet()
        self._step_rate, self._environment = step_rate, environment
        self._everything: list[int] = []
        self._bodies: list[int] = []
        with _silence():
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

    def __enter__(self) -> "BulletWorld":
        return self

    def __exit__(self, *exception: object) -> None:
        self._call("disconnect")

    def add_floor(self, obj: bytes) -> None:
        floor = self._load(obj, size=2.0, fixed=True)
        self._change(
            floor, lateralFriction=self._environment.floor_friction, restitution=self._environment.floor_restitution
        )

    def add_body(self, obj: bytes, *, size: float, mass: float, friction: float, restitution: float) -> int:
        body = self._load(obj, size=size, fixed=False)
        self._change(body, lateralFriction=friction, mass=mass, restitution=restitution)
        self._bodies.append(body)
        return body

    def place(self, body: int, position: Float[np.ndarray, " 3"], wxyz: Float[np.ndarray, " 4"]) -> None:
        # Kubric sets a pose in three steps. Each read-back passes through a matrix and changes the last bits.
        self._call("resetBasePositionAndOrientation", body, self._pose(body)[0], np.roll(wxyz, -1).tolist())
        for target in ([0.0, 0.0, 0.0], position.tolist()):
            self._call("resetBasePositionAndOrientation", body, target, self._pose(body)[1])

    def overlaps(self, body: int) -> bool:
        """Whether `body` touches the floor or another body."""
        others = (other for other in self._everything if other != body)
        return any(self._call("getClosestPoints", body, other, distance=0) for other in others)

    def throw(self, body: int, velocity: Float[np.ndarray, " 3"], spin: Float[np.ndarray, " 3"]) -> None:
        self._call("resetBaseVelocity", body, velocity.tolist(), spin.tolist())

    def record(self, *, frames: int, frame_rate: int) -> Motion:
        """Runs the world. Frame 0 is its present state."""
        steps, remainder = divmod(self._step_rate, frame_rate)
        if remainder:
            raise ValueError(f"{self._step_rate} steps a second do not divide into {frame_rate} frames")
        states = np.empty((frames, len(self._bodies), 13), dtype=np.float32)
        with _silence():
            for frame in range(frames):
                for _ in range(steps if frame else 0):
                    self._call("stepSimulation")
                for slot, body in enumerate(self._bodies):
                    position, (x, y, z, w) = self._pose(body)
                    velocity, spin = self._call("getBaseVelocity", body)
                    states[frame, slot] = (*position, w, x, y, z, *velocity, *spin)
        return Motion(*(part.copy() for part in np.split(states, [3, 7, 10], axis=-1)))

    def _load(self, obj: bytes, *, size: float, fixed: bool) -> int:
        with tempfile.TemporaryDirectory() as folder, _silence():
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
        self._everything.append(body)
        return body

    def _change(self, body: int, **dynamics: float) -> None:
        for name, value in dynamics.items():
            self._call("changeDynamics", body, -1, **{name: value})

    def _pose(self, body: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self._call("getBasePositionAndOrientation", body)

    def _call(self, function: str, *args: Any, **options: Any) -> Any:
        return getattr(self._pybullet, function)(*args, **options, physicsClientId=self._client)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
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
