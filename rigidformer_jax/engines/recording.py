"""One scene's poses over time: what an engine produces and a dataset stores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Float32, Float64

from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.geometry.solid import solid_of_mesh
from rigidformer_jax.physics.flight import mean_velocities, velocity_after
from rigidformer_jax.scene.checks import Properties
from rigidformer_jax.scene.environment import FLOOR, GRAVITY, Control, Floor

# A recording's arrays: those with one number for each body, and those with this many for each frame and body.
PROPERTIES = ("size", "mass", "friction", "restitution")
TRACKS = {"positions": 3, "quaternions": 4, "velocities": 3, "angular_velocities": 3}
# What a recording may state besides. Only a solver reads it.
BODY_DETAILS = {"centres_of_mass": (3,), "inertia": (3, 3), "kinematic": ()}
VELOCITIES, LOADS = ("velocities", "angular_velocities"), Control._fields
DETAILS = (*VELOCITIES, *LOADS, *BODY_DETAILS)
STEP_RATE = 2400  # the solver steps per second that made the training data


class Environment(NamedTuple):
    """What acts on a scene's bodies from outside. The defaults are the benchmark's."""

    gravity: tuple[float, ...] = GRAVITY
    floor_friction: float = FLOOR.friction
    floor_restitution: float = FLOOR.restitution
    floor_height: float = FLOOR.height

    def __str__(self) -> str:
        gravity = ", ".join(f"{value + 0.0:g}" for value in self.gravity)
        floor = f"floor friction {self.floor_friction:g} and restitution {self.floor_restitution:g}"
        return f"gravity ({gravity}), {floor}" + (f" at z = {self.floor_height:g}" if self.floor_height else "")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Recording:
    """Vertex `v` of body `i` is at `positions[t, i] + size[i] * R(quaternions[t, i]) v`. Units are SI, z is up."""

    name: str
    positions: Float32[np.ndarray, "frames bodies 3"]
    quaternions: Float32[np.ndarray, "frames bodies 4"]  # wxyz
    shape: tuple[str, ...]
    size: Float64[np.ndarray, " bodies"]
    mass: Float64[np.ndarray, " bodies"]
    friction: Float64[np.ndarray, " bodies"]
    restitution: Float64[np.ndarray, " bodies"]
    frame_rate: float
    gravity: tuple[float, ...] = GRAVITY
    floor_friction: float | None = None
    floor_restitution: float | None = None
    floor_height: float | None = None

    # Only a solver reads these. They mean what they do for `Scene.from_meshes`, and `size` does not scale them.
    velocities: Float32[np.ndarray, "frames bodies 3"] | None = None  # of the centres of mass
    angular_velocities: Float32[np.ndarray, "frames bodies 3"] | None = None
    centres_of_mass: Float64[np.ndarray, "bodies 3"] | None = None
    inertia: Float64[np.ndarray, "bodies 3 3"] | None = None
    kinematic: Bool[np.ndarray, " bodies"] | None = None
    # Row t acts from frame t to the next.
    forces: Float32[np.ndarray, "frames bodies 3"] | None = None
    torques: Float32[np.ndarray, "frames bodies 3"] | None = None

    # The rest is written to a dataset where known, and not read back.
    seed: int | None = None
    step_rate: int | None = None
    material: tuple[str, ...] | None = None
    generator: dict[str, str | int] | None = None

    @property
    def num_frames(self) -> int:
        return self.positions.shape[0]

    @property
    def num_bodies(self) -> int:
        return self.positions.shape[1]

    @property
    def properties(self) -> list[Properties]:
        return list(map(Properties, self.mass, self.friction, self.restitution))

    @property
    def environment(self) -> Environment:
        """Gravity and the floor, with the benchmark's values for those that are not known."""
        return Environment(**{key: value for key in Environment._fields if (value := getattr(self, key)) is not None})

    @property
    def floor(self) -> Floor:
        environment = self.environment
        return Floor(environment.floor_height, environment.floor_friction, environment.floor_restitution)

    @property
    def details(self) -> dict[str, np.ndarray]:
        """Those of `DETAILS` that it states."""
        return {key: value for key in DETAILS if (value := getattr(self, key)) is not None}

    @property
    def is_kinematic(self) -> Bool[np.ndarray, " bodies"]:
        return np.zeros(self.num_bodies, bool) if self.kinematic is None else self.kinematic

    @property
    def is_driven(self) -> Bool[np.ndarray, " bodies"]:
        """The bodies that more than gravity and contacts move: kinematic ones, and those with forces or torques."""
        driven = self.is_kinematic
        for track in (self.forces, self.torques):
            driven = driven if track is None else driven | track.any(axis=(0, 2))
        return driven

    def centres(self, meshes: Mapping[str, Mesh]) -> Float[np.ndarray, "bodies 3"]:
        """The centres of mass in the bodies' own frames: those that it states, or else those of uniform density."""
        uniform = self.size[:, None] * [solid_of_mesh(meshes[shape]).centre for shape in self.shape]
        stated = self.centres_of_mass
        return uniform if stated is None else np.where(np.isnan(stated), uniform, stated)

    def controls(self, stride: int = 1) -> Control:
        """The mean force and torque over each step of `stride` frames from frame 0: [steps, bodies, 3], or None."""
        steps = (self.num_frames - 1) // stride
        return Control._make(
            None if track is None else track[: steps * stride].reshape(steps, stride, -1, 3).mean(axis=1)
            for track in (self.forces, self.torques)
        )

    def initial_velocities(self) -> tuple[Float[np.ndarray, "bodies 3"], Float[np.ndarray, "bodies 3"]]:
        """Linear and angular, at frame 0. If they are not stated, they come from two frames."""
        if self.velocities is not None and self.angular_velocities is not None:
            return self.velocities[0], self.angular_velocities[0]
        seconds = 1 / self.frame_rate
        linear, angular = mean_velocities(self.positions[:2].astype(np.float64), self.quaternions[:2], seconds)
        return velocity_after(linear[0], np.array(self.gravity), -seconds / 2), angular[0]

    def with_poses(
        self, positions: Float[np.ndarray, "frames bodies 3"], quaternions: Float[np.ndarray, "frames bodies 4"]
    ) -> Self:
        """The same bodies with another motion."""
        return dataclasses.replace(
            self, positions=positions, quaternions=quaternions, velocities=None, angular_velocities=None
        )

    def unscaled_points(self, body: int, mesh: Mesh, frames: Sequence[int]) -> Float32[np.ndarray, "frames n 3"]:
        """The posed vertices without `size`. Their float32 rounding decides the ties of the author's point order."""
        rotation = rotation_matrix(self.quaternions[list(frames), body])
        return (mesh.vertices @ rotation.mT + self.positions[list(frames), body, None]).astype(np.float32)

    def world_points(self, body: int, mesh: Mesh, frames: Sequence[int]) -> Float32[np.ndarray, "frames n 3"]:
        """The model's input, rounded twice as the author's is."""
        origin = self.positions[list(frames), body, None].astype(np.float64)
        return (origin + self.size[body] * (self.unscaled_points(body, mesh, frames) - origin)).astype(np.float32)
