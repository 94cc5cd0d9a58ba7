"""The static sizes of a packed batch, and how scenes are assigned to groups.

Scenes share *groups* of body slots, a few scenes to a group, so that crowded and sparse scenes even out. Attention runs
within a group under a mask, and every other layer sees one flat list with little padding. Points sit in *tiles* of 64.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

TILE = 64
# Attention over a group costs the square of its length. Up to this length that is small beside the dense layers.
_GROUP_BODIES = 32
# Up to this many tiles, padding costs less than one more compilation.
_FEW_TILES = 128


class Sizes(NamedTuple):
    """How large some scenes are."""

    bodies: Int[np.ndarray, " scenes"]  # 0 for a place that holds no scene
    points: Int[np.ndarray, " bodies"]  # scene after scene
    paired: bool = True  # whether points search the other bodies' points, and so need pairs of tiles

    @property
    def tiles(self) -> Int[np.ndarray, " bodies"]:
        return -(-self.points // TILE)

    @property
    def scene(self) -> Int[np.ndarray, " bodies"]:
        return np.repeat(np.arange(len(self.bodies)), self.bodies)

    @property
    def partners(self) -> Int[np.ndarray, " bodies"]:
        """How many tiles each tile of a body searches: those of the other bodies of its scene."""
        return self.paired * (self.scene_tiles[self.scene] - self.tiles)

    @property
    def scene_tiles(self) -> Int[np.ndarray, " scenes"]:
        return np.bincount(self.scene, self.tiles).astype(int)

    @property
    def scene_pairs(self) -> Int[np.ndarray, " scenes"]:
        return np.bincount(self.scene, self.tiles * self.partners).astype(int)


class Capacity(NamedTuple):
    """The array lengths that one compiled program is made for."""

    groups: int
    scenes_per_group: int
    slots: int  # bodies in a group
    tiles: int
    tiles_per_body: int
    partners: int  # tiles that one tile searches for neighbours
    pairs: int  # such searches in all

    def holds(self, need: "Capacity") -> bool:
        return all(have >= want for have, want in zip(self, need, strict=True))

    def aligned(self) -> "Capacity":
        """Where every body is one tile, tile i is body slot i and nothing has to be gathered between them."""
        if self.tiles_per_body > 1:
            return self
        tiles = self.groups * self.slots
        return self._replace(tiles=tiles, pairs=tiles * self.partners)


def grouping(scenes: int, mean_bodies: float) -> tuple[int, int]:
    """The number of groups, and of scenes in each."""
    most = int(np.clip(_GROUP_BODIES // mean_bodies, 1, min(4, scenes)))
    # Every place for a scene carries register tokens, filled or not.
    per_group = min(range(most, most // 2, -1), key=lambda count: -scenes % count)
    return -(-scenes // per_group), per_group


def assign(bodies: Int[np.ndarray, " scenes"], groups: int, scenes_per_group: int) -> Int[np.ndarray, "groups places"]:
    """Each group's scenes, so that groups hold about equally many bodies. Indices past the last scene are spare."""
    bodies = np.pad(bodies, (0, groups * scenes_per_group - len(bodies)))
    assigned = np.argsort(-bodies, kind="stable").reshape(scenes_per_group, groups).T.copy()
    # Place by place, the largest scene goes to the group that is lightest without it.
    for place in 2 * list(range(scenes_per_group - 1, -1, -1)):
        others = bodies[assigned].sum(axis=1) - bodies[assigned[:, place]]
        largest_first = assigned[np.argsort(-bodies[assigned[:, place]], kind="stable"), place]
        assigned[np.argsort(others, kind="stable"), place] = largest_first
    return assigned


def needed(sizes: Sizes, groups: int, scenes_per_group: int) -> Capacity:
    """The smallest capacity that holds these scenes."""
    bodies = np.pad(sizes.bodies, (0, groups * scenes_per_group - len(sizes.bodies)))
    slots = bodies[assign(sizes.bodies, groups, scenes_per_group)].sum(axis=1).max()
    tiles, partners = sizes.tiles, sizes.partners
    lengths = slots, tiles.sum(), tiles.max(initial=1), partners.max(initial=1), tiles @ partners
    return Capacity(groups, scenes_per_group, *(max(1, int(length)) for length in lengths))


def round_up(length: int, steps_per_octave: int) -> int:
    step = max(1, 2 ** (length.bit_length() - 1) // steps_per_octave)
    return -(-length // step) * step


def shared_capacity(sizes: Sizes) -> Capacity:
    """A capacity for these scenes, rounded so that others of similar size get the same one."""
    capacity = _rounded(sizes)
    return capacity if sizes.paired else capacity._replace(partners=1, pairs=1)


def _rounded(sizes: Sizes) -> Capacity:
    groups, scenes_per_group = grouping(round_up(len(sizes.bodies), 8), sizes.bodies.mean())
    need = needed(sizes, groups, scenes_per_group)
    slots = round_up(need.slots, 8) if groups > 1 else -(-round_up(need.slots, 8) // 8) * 8
    if need.tiles_per_body == 1:
        partners = min(slots - 1, round_up(max(need.partners, 10), 4)) if groups > 1 else slots - 1
        return need._replace(slots=slots, partners=max(1, partners)).aligned()
    tiles_per_body = round_up(max(need.tiles_per_body, 20), 4)
    if need.tiles <= _FEW_TILES:
        tiles = -(-need.tiles // 16) * 16
        return Capacity(groups, scenes_per_group, slots, tiles, tiles_per_body, tiles, tiles**2)
    tiles, partners, pairs = round_up(need.tiles, 8), round_up(need.partners, 2), round_up(need.pairs, 4)
    return Capacity(groups, scenes_per_group, slots, tiles, tiles_per_body, partners, pairs)
