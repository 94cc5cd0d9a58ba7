"""Prepares batches ahead of the devices, and finds the compiled update for each."""

import collections
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import loky
import numpy as np

from rigidformer_jax.backend import with_callers_settings
from rigidformer_jax.data.sampling.packing import PackedWindows, Packer
from rigidformer_jax.data.sampling.tracks import Sampler, Windows
from rigidformer_jax.garbage import collector_paused
from rigidformer_jax.training.devices import Devices, Program
from rigidformer_jax.world.capacity import Capacity, grouping, needed

_SAMPLES = 300
# In standard deviations above the mean need: nine batches in ten, and all but about one in a million.
_MARGINS = (1.5, 5.0)


def plan_capacities(sampler: Sampler, packer: Packer, *, devices: int, most: int) -> list[Capacity]:
    """At most `most` capacities for one device's shard, smallest first. The last holds any batch."""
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
    samples = (sampler.draw(update % sampler.updates_per_epoch).split(devices)[0] for update in range(_SAMPLES))
    needs = np.array([needed(packer.sizes_of(shard), groups, per_group) for shard in samples])
    # All devices run one program, so a batch needs what its largest shard does.
    needs = needs[rng.integers(_SAMPLES, size=(10 * _SAMPLES, devices))].max(axis=1)
    planned = []
    for margin in _MARGINS[-(most - 1) :]:
        typical = Capacity(
            *np.minimum(np.ceil(needs.mean(axis=0) + margin * needs.std(axis=0)), worst).astype(int).tolist()
        )
        planned.append(worst._replace(slots=typical.slots, tiles=typical.tiles, pairs=typical.pairs))
    return list(dict.fromkeys(capacity.aligned() for capacity in (*planned, worst)))


def capacity_for(shards: Sequence[Windows], packer: Packer, capacities: Sequence[Capacity]) -> Capacity:
    """The first that holds each of them."""
    needs = [needed(packer.sizes_of(shard), capacities[0].groups, capacities[0].scenes_per_group) for shard in shards]
    return next(capacity for capacity in capacities if all(map(capacity.holds, needs)))


_AHEAD, _THREADS = 8, 4
# Capacities that this many updates need are compiled side by side. Any other waits for a batch that needs it.
_FORESIGHT = 100
_SECONDS_FROM_CACHE = 3


class Prefetcher:
    def __init__(
        self, sampler: Sampler, packer: Packer, capacities: list[Capacity], devices: Devices, updates: range
    ) -> None:
        """Begins to compile the first update. The caller's next work overlaps with that."""
        self._sampler, self._capacities, self._devices, self.updates = sampler, capacities, devices, updates
        self._packer = packer
        self._compiler = ThreadPoolExecutor(len(capacities))
        self._programs: dict[Capacity, Future] = {}
        self._first = self._compile(self._draw(updates.start)[0])
        self._cached_by = time.monotonic() + _SECONDS_FROM_CACHE

    def wait_until_ready(self) -> None:
        # A cache that has the first program has the others too, and the run need not wait for them to be traced.
        if not wait([self._first], max(0, self._cached_by - time.monotonic())).done:
            self.compile_ahead()
        self._first.result()

    def compile_ahead(self) -> list[Future]:
        """Begins to compile what the next updates need."""
        return [self._compile(self._draw(update)[0]) for update in self.updates[:_FORESIGHT]]

    def program(self, capacity: Capacity) -> Program:
        return self._compile(capacity).result()

    def _compile(self, capacity: Capacity) -> Future:
        if capacity not in self._programs:
            empty = self._sampler.draw(self.updates.start).split(self._sampler.batch_size + 1)[-1]
            with collector_paused():
                lowered = self._devices.lower(self._packer.pack(empty, capacity))
            self._programs[capacity] = self._compiler.submit(with_callers_settings(self._devices.compile), lowered)
        return self._programs[capacity]

    def batches(self) -> Iterator[tuple[Capacity, PackedWindows]]:
        """Each update's capacity, and its windows on this host's devices."""
        batch = with_callers_settings(self._batch)
        with ThreadPoolExecutor(min(_THREADS, -(-loky.cpu_count() // 2))) as threads:
            ahead = collections.deque(threads.submit(batch, update) for update in self.updates[:_AHEAD])
            for update in self.updates:
                if update + _AHEAD in self.updates:
                    ahead.append(threads.submit(batch, update + _AHEAD))
                yield ahead.popleft().result()

    def _draw(self, update: int) -> tuple[Capacity, list[Windows]]:
        shards = self._sampler.draw(update).split(self._devices.count)
        # Every host measures every shard, and so all choose the same program without a word between them.
        return capacity_for(shards, self._packer, self._capacities), shards

    def _batch(self, update: int) -> tuple[Capacity, PackedWindows]:
        capacity, draws = self._draw(update)
        return capacity, self._devices.shard([self._packer.pack(draws[i], capacity) for i in self._devices.local])
