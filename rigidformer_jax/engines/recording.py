"""One scene's poses over time: what an engine produces and a dataset stores."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Float64

from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.geometry.quaternions import rotation_matrix
from rigidformer_jax.scene.environment import FLOOR, GRAVITY


class Environment(NamedTuple):
    """What acts on a scene's bodies from outside. The defaults are the benchmark's."""

    gravity: tuple[float, ...] = GRAVITY
    floor_friction: float = FLOOR.friction
    floor_restitution: float = FLOOR.restitution

    def __str__(self) -> str:
        gravity = ", ".join(f"{value + 0.0:g}" for value in self.gravity)
        return f"gravity ({gravity}), floor friction {self.floor_friction:g} and restitution {self.floor_restitution:g}"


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

    # The rest is written to a dataset where known, and not read back.
    seed: int | None = None
    step_rate: int | None = None
    material: tuple[str, ...] | None = None
    generator: dict[str, str | int] | None = None
    velocities: Float32[np.ndarray, "frames bodies 3"] | None = None
    angular_velocities: Float32[np.ndarray, "frames bodies 3"] | None = None

    @property
    def num_frames(self) -> int:
        return self.positions.shape[0]

    @property
    def num_bodies(self) -> int:
        return self.positions.shape[1]

    @property
    def properties(self) -> Float64[np.ndarray, "bodies 3"]:
        """Mass, friction and restitution, as the networks take them."""
        return np.stack([self.mass, self.friction, self.restitution], axis=-1)

    @property
    def environment(self) -> Environment:
        """The benchmark's values stand in for those that are not known."""
        return Environment(**{key: value for key in Environment._fields if (value := getattr(self, key)) is not None})

    def unscaled_points(self, body: int, mesh: Mesh, frames: Sequence[int]) -> Float32[np.ndarray, "frames n 3"]:
        """The posed vertices without `size`. Their float32 rounding decides the ties of the author's point order."""
        rotation = rotation_matrix(self.quaternions[list(frames), body])
        return (mesh.vertices @ rotation.mT + self.positions[list(frames), body, None]).astype(np.float32)

    def world_points(self, body: int, mesh: Mesh, frames: Sequence[int]) -> Float32[np.ndarray, "frames n 3"]:
        """The model's input, rounded twice as the author's is."""
        origin = self.positions[list(frames), body, None].astype(np.float64)
        return (origin + self.size[body] * (self.unscaled_points(body, mesh, frames) - origin)).astype(np.float32)
