import numpy as np

from rigidformer_jax.data.splits import SEEDS


def test_the_splits_are_hopnets():
    assert [len(seeds) for seeds in SEEDS.values()] == [960, 120, 120]
    assert sorted(sum(SEEDS.values(), ())) == list(range(1, 1201))
    assert list(SEEDS["train"]) == sorted(np.random.default_rng(0).choice(1200, 960, replace=False) + 1)
    assert (SEEDS["validation"][:3], SEEDS["test"][:3]) == ((15, 16, 26), (4, 40, 47))
