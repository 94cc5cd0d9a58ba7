"""Prepares batches ahead of the devices, and finds the compiled update for each."""

import collections
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from rigidformer_jax.scene.capacity import Capacity, needed
from rigidformer_jax.training.capacities import Sampler, shares
from rigidformer_jax.training.devices import Devices
from rigidformer_jax.training.update import State

_AHEAD = 4


class Feed:
    def __init__(self, sampler: Sampler, capacities: list[Capacity], devices: Devices, state: State) -> None:
        self._sampler, self._capacities, self._devices = sampler, capacities, devices
        self._programs: dict[Capacity, Future] = {}
        self._compiler = ThreadPoolExecutor(len(capacities))
        # The last of several capacities is for batches so large that most runs never meet one.
        for capacity in capacities[:-1] or capacities:
            self._compile(capacity, state)

    def _compile(self, capacity: Capacity, state: State) -> None:
        empty = shares(self._sampler.draw(0), self._sampler.batch_size + 1)[-1]
        share = self._sampler.pack(empty, capacity)
        self._programs[capacity] = self._devices.compile(state, share, self._compiler.submit)

    def wait_for_compilation(self) -> None:
        for program in self._programs.values():
            program.result()

    def program(self, capacity: Capacity, state: State) -> jax.stages.Compiled:
        if capacity not in self._programs:
            self._compile(capacity, state)
        return self._programs[capacity].result()

    def batches(self, updates: range) -> Iterator[tuple[Capacity, Any]]:
        """Each update's capacity, and its windows on this host's devices."""
        with ThreadPoolExecutor(1) as packer:
            ahead = collections.deque(packer.submit(self._batch, update) for update in updates[:_AHEAD])
            for update in updates:
                if update + _AHEAD in updates:
                    ahead.append(packer.submit(self._batch, update + _AHEAD))
                yield ahead.popleft().result()

    def _batch(self, update: int) -> tuple[Capacity, Any]:
        sampler, first = self._sampler, self._capacities[0]
        draws = shares(sampler.draw(update), self._devices.count)
        # Every host measures every share, and so all choose the same program without a word between them.
        needs = [needed(sampler.sizes.take(draw.scene), first.groups, first.scenes_per_group) for draw in draws]
        capacity = next(capacity for capacity in self._capacities if all(map(capacity.holds, needs)))
        return capacity, self._devices.share_out([sampler.pack(draws[i], capacity) for i in self._devices.local])
