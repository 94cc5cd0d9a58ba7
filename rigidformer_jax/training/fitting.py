"""Fits a few parameters to residuals that are rough and have outliers, and finds how far each could be off.

Derivatives are differences over a finite step. They follow the trend across the jumps that impacts make, where an exact
derivative would not, and need only the forward program.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " parameters"]
Residuals = Float[np.ndarray, "n 3"]

_SMOOTHING = 0.02  # in the residuals' unit. Under it, the cost is their square.
_MOST_ITERATIONS = 12
_STEPS = 0.004, 0.08  # the least and the most for a difference
_GRID = 8
# By this factor or more, others' freedom multiplies the variance of a parameter that is known only together with them.
_CONFOUNDED = 1e3


class Fit(NamedTuple):
    best: Vector
    low: Vector
    high: Vector


class Problem(NamedTuple):
    """The cost is the weighted mean length of the residuals, so that outliers count for little."""

    residuals: Callable[[Vector], Residuals]
    weight: Float[np.ndarray, " n"]  # sums to 1
    low: Vector  # bounds
    high: Vector

    def cost(self, x: Vector) -> float:
        return float(self.weight @ _lengths(self.residuals(x.clip(self.low, self.high))))

    def solve(self, start: Vector, *, tolerance: float) -> Fit:
        """An interval holds the values that cost at most 1 + `tolerance` times the least, if the others adapt."""
        x, cost, step = start, self.cost(start), np.full(len(start), _STEPS[1])
        for _ in range(_MOST_ITERATIONS):
            gradient, curvature = self._model(x, step)
            free = ~((x <= self.low) & (gradient > 0) | (x >= self.high) & (gradient < 0))
            # Marquardt's damping, and a floor under it for parameters that do nothing.
            damped = curvature * np.outer(free, free) + np.diag(1e-3 * np.diag(curvature) + 1e-2 * cost)
            newton = -np.linalg.solve(damped, gradient * free)
            trials = [(x + (length * newton).clip(-0.7, 0.7)).clip(self.low, self.high) for length in (0.4, 1.2, 4)]
            least, best = min(zip(map(self.cost, trials), trials, strict=True), key=lambda pair: pair[0])
            is_settled = least > (1 - 1e-3) * cost
            if least < cost:
                step, x, cost = abs(best - x).clip(step / 3, _STEPS[1]).clip(_STEPS[0]), best, least
            if is_settled:
                break
        return Fit(x, *self._intervals(x, cost, curvature, tolerance))

    def scanned(self, x: Vector) -> Vector:
        """Tries each parameter across its range, since a bounce that is far off gives no hint of the way."""
        cost = self.cost(x)
        for _ in range(2):
            before = cost
            for index in range(len(x)):
                # Denser near the top, since the parameters are logarithms.
                for part in np.linspace(0, 1, _GRID + 1)[:-1] ** 2:
                    trial = x.copy()
                    trial[index] = self.high[index] - part * (self.high[index] - self.low[index])
                    if (own := self.cost(trial)) < 0.97 * cost:
                        x, cost = trial, own
            if cost > 0.7 * before or len(x) == 1:
                break
        return x

    def _model(self, x: Vector, steps: Vector) -> tuple[Vector, Float[np.ndarray, "parameters parameters"]]:
        """The cost's gradient and its Gauss-Newton curvature, as in iteratively reweighted least squares."""
        here, columns = self.residuals(x), []
        for index, change in enumerate(np.diag(steps)):
            up, down = ((x + sign * change).clip(self.low, self.high) for sign in (1, -1))
            columns.append((self.residuals(up) - self.residuals(down)) / np.float32(up[index] - down[index]))
        jacobian = np.stack(columns)
        # A residual that jumps within the step would otherwise pass for one that is very sensitive.
        reach = np.sqrt(np.einsum("pni,pni,p->n", jacobian, jacobian, np.float32(steps**2)))
        weighted = (jacobian * (self.weight / (_lengths(here) + reach)).astype(np.float32)[:, None]).reshape(len(x), -1)
        return weighted @ here.ravel().astype(float), weighted.astype(float) @ jacobian.reshape(len(x), -1).T

    def _intervals(self, x: Vector, cost: float, curvature: np.ndarray, tolerance: float) -> tuple[Vector, Vector]:
        covariance = np.linalg.inv(curvature + np.diag(1e-6 * np.diag(curvature) + 1e-3 * cost))
        ends = np.stack([self.low, self.high])
        for index, column in enumerate(covariance):
            if column[index] * curvature[index, index] < _CONFOUNDED:
                guess = np.clip(np.sqrt(2 * tolerance * cost * column[index]), 1e-3, 0.3)
                for side, sign in enumerate((-1, 1)):
                    room, way = abs(ends[side, index] - x[index]), sign * column / column[index]
                    ends[side, index] = x[index] + sign * self._reach(x, way, guess, room, cost, tolerance)
        return ends[0], ends[1]

    def _reach(self, x: Vector, way: Vector, guess: float, room: float, cost: float, tolerance: float) -> float:
        """How far along `way` the true cost stays within the tolerance."""
        inside, outside, distance = (0.0, 0.0), None, min(guess, room)
        while inside[0] < room and (outside is None or outside[0] > max(1.5 * inside[0], 2e-3)):
            excess = (self.cost(x + distance * way) / cost - 1) / tolerance
            inside, outside = ((distance, excess), outside) if excess <= 1 else (inside, (distance, excess))
            distance = min(2 * distance, room) if outside is None else (inside[0] + outside[0]) / 2
        return room if outside is None else float(np.interp(1, (inside[1], outside[1]), (inside[0], outside[0])))


def _lengths(residuals: Residuals) -> Float[np.ndarray, " n"]:
    return np.sqrt(np.einsum("ni,ni->n", residuals, residuals) + _SMOOTHING**2)
