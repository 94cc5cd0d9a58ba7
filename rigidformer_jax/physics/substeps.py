"""How long each body's next substep is.

A scene goes on by intervals in which no body can reach one that is not near it already. Within an interval, each group
of near bodies takes the substeps that its own impacts need. So the time for a scene grows only with its bodies.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rigidformer_jax.geometry.arrays import length
from rigidformer_jax.geometry.quaternions import AnyArray
from rigidformer_jax.physics.impulses import Contacts, Sides
from rigidformer_jax.physics.islands import components
from rigidformer_jax.physics.system import Bodies, group_max

# The most that a substep may do. Lengths are in units of the smaller body's size.
_FALL = 0.005  # from rest
_TURN = 0.3  # radians
_PASS = 0.5  # along a body that is touched
_AFTER_IMPACT = 0.1  # of the way that an impact cuts short
_GLANCE = 0.01  # across the normal, on the way to an impact


class Clock(NamedTuple):
    """Times count down to the end of the step."""

    left: Float[Array, " O"]
    stop: Float[Array, " O"]  # the end of the interval
    group: Int[Array, " O"]

    @classmethod
    def start(cls, seconds: Float[Array, " O"]) -> "Clock":
        return cls(seconds, seconds, jnp.arange(len(seconds)))

    def _is_together(self, bodies: Bodies) -> Bool[Array, " O"]:
        return group_max(self.left > self.stop, bodies.scene) == 0

    def ahead(self, bodies: Bodies, sides: Sides) -> Float[Array, " O"]:
        """How far each body may go before its contacts are known. It is 0 while it waits for others."""
        falling = length(sides.acceleration[:-1]) / bodies.size + length(sides.spin_rate[:-1])
        rate = flight_rate(falling, (bodies.reach > 0) * length(sides.spin[:-1]))
        interval = self.left / jnp.maximum(jnp.ceil(self.left * group_max(rate, bodies.scene) - 0.05), 1)
        return jnp.where(self._is_together(bodies), interval, self.left - self.stop)

    def tick(
        self, bodies: Bodies, sides: Sides, contacts: Contacts, closing: Float[Array, "M 4"], ahead: Float[Array, " O"]
    ) -> tuple[Float[Array, " O"], "Clock"]:
        """The substep, and the clock after it. `closing` is each contact point's speed of approach."""
        owner, is_new = contacts.owner(bodies.free), self._is_together(bodies)
        of_scene, of_group = _rates(contacts, jnp.maximum(closing, 0), sides, bodies.reach)
        interval = _within(ahead, group_max(of_scene, bodies.scene, owner))
        stop = jnp.where(is_new, self.left - interval, self.stop)
        is_link = jnp.append(moves(bodies, sides), False)[contacts.bodies].all(axis=1) & contacts.real.any(axis=1)
        group = jnp.where(is_new, components(jnp.where(is_link[:, None], contacts.bodies, 0), len(ahead)), self.group)
        longest = jnp.where(is_new, interval, ahead)
        h = _within(longest, group_max(jnp.maximum(of_scene, of_group), group, owner))
        return h, Clock(jnp.where(h < longest, self.left - h, stop), stop, group)


def flight_rate(falling: AnyArray, spin: AnyArray) -> AnyArray:
    """The substeps in a second of a body that hits nothing, with its acceleration in its own sizes."""
    xp = falling.__array_namespace__()
    return xp.maximum(xp.sqrt(falling / (2 * _FALL)), spin / _TURN)


def moves(bodies: Bodies, sides: Sides) -> Bool[Array, " O"]:
    """False for a fixed body, which is the same at every time and so belongs to no group."""
    return bodies.free | (sides.velocity[:-1] != 0).any(axis=1) | (sides.spin[:-1] != 0).any(axis=1)


def _within(longest: Array, rate: Array) -> Array:
    """It leaves no sliver of the time over."""
    return jnp.where(longest * rate > 1, jnp.minimum(1 / jnp.maximum(rate, 1e-30), 0.8 * longest), longest)


def _rates(
    contacts: Contacts, closing: Float[Array, "M 4"], sides: Sides, reach: Float[Array, " O"]
) -> tuple[Float[Array, " M"], Float[Array, " M"]]:
    """One over the longest interval, and over the longest substep for which a manifold stands for its two shapes.

    Bodies advance no further than to a glancing impact, whose normal is then found again (Mirtich 1996).
    """
    size, gaps, normal = contacts.size[:, None], jnp.maximum(contacts.gaps, 0), contacts.normal
    both = sides.velocity[contacts.bodies]
    sliding = length(jnp.cross(both[:, 1] - both[:, 0], normal))[:, None]
    sliding *= contacts.bodies[:, :1] < len(reach)  # The floor has no end.
    # A turn brings other points of a rim or a hull forward than the manifold has.
    turning = (length(sides.spin) * jnp.append(reach, 0))[contacts.bodies].max(axis=1, keepdims=True)
    rate = jnp.maximum(turning / (gaps + _AFTER_IMPACT * size), sliding / (gaps + _PASS * size))
    across = sliding + turning
    # The way to the impact is across * gap / closing. The substep ends with half of what is allowed still to go.
    allowed = closing * _GLANCE * size
    is_glancing = (across * gaps > allowed) & (gaps > 1e-3 * size)
    rate = jnp.maximum(rate, is_glancing * closing * across / jnp.where(is_glancing, across * gaps - allowed / 2, 1))
    # Points that arrive one after another get a substep each.
    arrival = jnp.where(contacts.real & (closing > 0), gaps / jnp.maximum(closing, 1e-30), jnp.inf)
    first = arrival.min(axis=1, keepdims=True)
    is_later = closing * first < gaps - _GLANCE * size / 2
    rate = jnp.maximum(rate, jnp.where(is_later, 1 / (0.9 * arrival + 0.1 * first), 0))
    of_scene, of_group = (
        jnp.where(contacts.real, x, 0).max(axis=1) for x in (closing / (gaps + _AFTER_IMPACT * size), rate)
    )
    return of_scene, of_group
