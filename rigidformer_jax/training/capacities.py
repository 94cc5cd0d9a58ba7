"""The few batch capacities that a run compiles."""

import numpy as np

from rigidformer_jax.data.windows import WindowSampler
from rigidformer_jax.scene.capacity import Capacity, grouping, needed

_TRIALS = 500
# In standard deviations above the mean need: nine batches in ten, and all but about one in a million.
_MARGINS = (1.5, 5.0)


def plan_capacities(sampler: WindowSampler, *, devices: int, most: int) -> list[Capacity]:
    """At most `most` capacities for one device's share, smallest first. The last holds any batch."""
    sizes, windows = sampler.sizes, -(-sampler.batch_size // devices)
    groups, per_group = grouping(windows, sizes.bodies.mean())
    tiles, pairs = (np.bincount(sizes.scene, count) for count in (sizes.tiles, sizes.tiles * sizes.partners))
    worst = Capacity(
        groups,
        per_group,
        slots=per_group * int(sizes.bodies.max()),
        tiles=windows * int(tiles.max()),
        tiles_per_body=int(sizes.tiles.max()),
        partners=max(1, int(sizes.partners.max())),
        pairs=max(1, windows * int(pairs.max())),
    )
    if most == 1:
        return [worst.aligned()]

    rng = np.random.default_rng(0)
    shares = rng.integers(len(sizes.bodies), size=(_TRIALS, windows))
    needs = np.array([needed(sampler.sizes_of(share), groups, per_group) for share in shares])
    # All devices run one program, so a batch needs what its largest share does.
    needs = needs[rng.integers(_TRIALS, size=(10 * _TRIALS, devices))].max(axis=1)
    planned = []
    for margin in _MARGINS[-(most - 1) :]:
        typical = Capacity(
            *np.minimum(np.ceil(needs.mean(axis=0) + margin * needs.std(axis=0)), worst).astype(int).tolist()
        )
        planned.append(worst._replace(slots=typical.slots, tiles=typical.tiles, pairs=typical.pairs))
    return list(dict.fromkeys(capacity.aligned() for capacity in (*planned, worst)))
