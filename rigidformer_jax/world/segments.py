"""Index arithmetic on lists that are made of consecutive segments, such as the bodies of scene after scene."""

import numpy as np
from jaxtyping import Int


def starts(lengths: Int[np.ndarray, " segments"]) -> Int[np.ndarray, " segments"]:
    """Where each of several segments begins when they stand one after another."""
    return np.cumsum(lengths) - lengths


def counting(lengths: Int[np.ndarray, " segments"]) -> Int[np.ndarray, " total"]:
    """0, 1, 2, ... within each segment."""
    return np.arange(lengths.sum()) - np.repeat(starts(lengths), lengths)


def filled(shape: int | tuple[int, ...], index: np.ndarray, values: np.ndarray, spare: int = 0) -> np.ndarray:
    """An index array of static length, with `values` at `index`."""
    array = np.full(shape, spare, np.int32)
    array[index] = values
    return array
