"""Tells ties between nearest vertices from mismatches.

The vector to the nearest obstacle jumps where two are equally near, and rounding then decides. So that one tie does
not spoil everything after it, the author's network is given our choice wherever that is as near as its own.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

FLOOR, WRONG = -1, -2
_EPS = float(np.finfo(np.float32).eps)


@dataclasses.dataclass(frozen=True)
class Choices:
    """The obstacle that our side chose for each point. N counts a scene's point slots, body after body."""

    points: Float[np.ndarray, "B T N 3"]
    obstacle: Int[np.ndarray, "B T N"]  # a point, FLOOR, or WRONG if our vector leads to no nearest obstacle
    real: Bool[np.ndarray, "B N"]

    @classmethod
    def of(
        cls,
        points: Float[np.ndarray, "B T O P 3"],
        vectors: Float[np.ndarray, "B T O P 3"],
        mask: Bool[np.ndarray, "B O P"],
    ) -> "Choices":
        """Checks our `vectors` by an exact search in float64."""
        obstacle = np.full(points.shape[:-1], WRONG)
        for at in np.ndindex(points.shape[:2]):
            if np.isfinite(points[at]).all() and np.isfinite(vectors[at]).all():
                obstacle[at] = _identify(points[at].astype(np.float64), vectors[at], mask[at[0]])
        shape = (*points.shape[:2], -1)
        return cls(points.reshape(*shape, 3), obstacle.reshape(shape), mask.reshape(len(mask), -1))


def _identify(
    points: Float[np.ndarray, "O P 3"], vectors: Float[np.ndarray, "O P 3"], mask: Bool[np.ndarray, "O P"]
) -> Int[np.ndarray, "O P"]:
    obstacle = np.full(mask.shape, WRONG)
    for slot in np.flatnonzero(mask.any(axis=1)):
        others = np.flatnonzero(mask & (np.arange(len(mask)) != slot)[:, None])
        tree = KDTree(points.reshape(-1, 3)[others])
        own, vector = points[slot, mask[slot]], vectors[slot, mask[slot]]
        shortest = np.minimum(tree.query(own)[0], np.abs(own[:, 2]))
        rounding = 4 * _EPS * shortest
        miss, index = tree.query(own + vector)
        on_floor = np.linalg.norm(vector - _to_floor(own), axis=-1) <= rounding
        chosen = np.where(on_floor, FLOOR, np.where(miss <= rounding, others[index], WRONG))
        obstacle[slot, mask[slot]] = np.where(np.linalg.norm(vector, axis=-1) <= shortest + rounding, chosen, WRONG)
    return obstacle


def _to_floor(points: Float[np.ndarray, "*shape 3"]) -> Float[np.ndarray, "*shape 3"]:
    return points * np.array([0, 0, -1], points.dtype)


@dataclasses.dataclass
class Referee:
    """Follows one pass of the author's code through its steps, and counts where it chose otherwise."""

    choices: Choices
    points: int = 0
    ties: int = 0
    mismatches: int = 0
    _step: int = 0

    def settle(
        self, points: Float[np.ndarray, "B N 3"], vectors: Float[np.ndarray, "B N 3"]
    ) -> Float[np.ndarray, "B N 3"]:
        """The author's vectors for its next step, but to our obstacle where the two tie."""
        step, real = self._step % self.choices.obstacle.shape[1], self.choices.real
        obstacle = self.choices.obstacle[:, step]
        to_point = np.take_along_axis(points, np.maximum(obstacle, 0)[..., None], axis=1) - points
        ours = np.where(obstacle[..., None] == FLOOR, _to_floor(points), to_point)
        differs = real & ((obstacle == WRONG) | (ours != vectors).any(axis=-1))

        our_length, their_length, radius = (np.linalg.norm(x.astype(float), axis=-1) for x in (ours, vectors, points))
        # The author ranks by |p|^2 + |q|^2 - 2 p.q, whose rounding grows with the distance from the origin.
        rounding = 8 * _EPS * (radius**2 + (radius + their_length) ** 2)
        # In a rollout the two sides' points drift apart, and each of the two lengths moves by up to twice that.
        drift = np.linalg.norm(points - self.choices.points[:, step], axis=-1).max(axis=1, where=real, initial=0)
        margin = rounding + 4 * drift[:, None] * (our_length + their_length)
        tied = differs & (obstacle != WRONG) & (np.abs(our_length**2 - their_length**2) <= margin)

        self._step += 1
        self.points += int(real.sum())
        self.ties += int(tied.sum())
        self.mismatches += int((differs & ~tied).sum())
        return np.where(tied[..., None], ours, vectors)
