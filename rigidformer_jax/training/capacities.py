"""The few capacities that a run compiles for one device's share of a batch."""

import numpy as np

from rigidformer_jax.sampling.packing import Packer
from rigidformer_jax.sampling.tracks import Sampler
from rigidformer_jax.scene.capacity import Capacity, grouping, needed

_TRIALS = 300
# In standard deviations above the mean need: nine batches in ten, and all but about one in a million.
_MARGINS = (1.5, 5.0)


def plan_capacities(sampler: Sampler, packer: Packer, *, devices: int, most: int) -> list[Capacity]:
    """At most `most` capacities for one device's share, smallest first. The last holds any batch."""
    sizes, windows = packer.sizes, -(-sampler.batch_size // devices)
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
    trials = (sampler.draw(update % sampler.updates_per_epoch).split(devices)[0] for update in range(_TRIALS))
    needs = np.array([needed(packer.sizes_of(share), groups, per_group) for share in trials])
    # All devices run one program, so a batch needs what its largest share does.
    needs = needs[rng.integers(_TRIALS, size=(10 * _TRIALS, devices))].max(axis=1)
    planned = []
    for margin in _MARGINS[-(most - 1) :]:
        typical = Capacity(
            *np.minimum(np.ceil(needs.mean(axis=0) + margin * needs.std(axis=0)), worst).astype(int).tolist()
        )
        planned.append(worst._replace(slots=typical.slots, tiles=typical.tiles, pairs=typical.pairs))
    return list(dict.fromkeys(capacity.aligned() for capacity in (*planned, worst)))
