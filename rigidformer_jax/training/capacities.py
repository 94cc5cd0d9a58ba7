"""How a global batch is shared among devices, and the few capacities that a run compiles for those shares."""

from typing import Any, Protocol

import numpy as np

from rigidformer_jax.scene.capacity import Capacity, Sizes, grouping, needed
from rigidformer_jax.training.update import Windows

_TRIALS = 300
# In standard deviations above the mean need: nine batches in ten, and all but about one in a million.
_MARGINS = (1.5, 5.0)


class Sampler(Protocol):
    sizes: Sizes  # of all its scenes
    batch_size: int
    updates_per_epoch: int

    def draw(self, update: int) -> Any:
        """A named tuple of arrays with one row for each sample. `scene` is among them."""

    def pack(self, draw: Any, capacity: Capacity) -> Windows: ...


def shares(draw: Any, count: int) -> list[Any]:
    """Consecutive parts of a draw, whose sizes differ by one at most."""
    return [type(draw)(*fields) for fields in zip(*(np.array_split(field, count) for field in draw), strict=True)]


def plan_capacities(sampler: Sampler, *, devices: int, most: int) -> list[Capacity]:
    """At most `most` capacities for one device's share, smallest first. The last holds any batch."""
    sizes, windows = sampler.sizes, -(-sampler.batch_size // devices)
    groups, per_group = grouping(windows, sizes.bodies.mean())
    worst = Capacity(
        groups,
        per_group,
        slots=per_group * int(sizes.bodies.max()),
        tiles=windows * int(sizes.scene_tiles.max()),
        tiles_per_body=int(sizes.tiles.max()),
        partners=max(1, int(sizes.partners.max())),
        pairs=max(1, windows * int(sizes.scene_pairs.max())),
    )
    if most == 1:
        return [worst.aligned()]

    rng = np.random.default_rng(0)
    trials = (sampler.draw(update % sampler.updates_per_epoch).scene[:windows] for update in range(_TRIALS))
    needs = np.array([needed(sizes.take(scenes), groups, per_group) for scenes in trials])
    # All devices run one program, so a batch needs what its largest share does.
    needs = needs[rng.integers(_TRIALS, size=(10 * _TRIALS, devices))].max(axis=1)
    planned = []
    for margin in _MARGINS[-(most - 1) :]:
        typical = Capacity(
            *np.minimum(np.ceil(needs.mean(axis=0) + margin * needs.std(axis=0)), worst).astype(int).tolist()
        )
        planned.append(worst._replace(slots=typical.slots, tiles=typical.tiles, pairs=typical.pairs))
    return list(dict.fromkeys(capacity.aligned() for capacity in (*planned, worst)))
