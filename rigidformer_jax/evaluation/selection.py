"""The score by which training chooses its best checkpoint."""

import math
import weakref

import numpy as np

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.dynamics.rollout import Diverged, rollout
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.evaluation.metrics import position_rmse
from rigidformer_jax.evaluation.predictors import check_batch, in_one_list, warmup_batches
from rigidformer_jax.evaluation.protocol import EvalCase, trials_of
from rigidformer_jax.networks.model import Model
from rigidformer_jax.scene.batch import Batch

# Training asks after every epoch. What is prepared for a dataset lives as long as the dataset does.
_PREPARED: weakref.WeakKeyDictionary[Dataset, dict[int, tuple[EvalCase, Batch]]] = weakref.WeakKeyDictionary()


def selection_score(model: Model, dataset: Dataset) -> float:
    """The mean position RMSE at frames 200, 300 and 400, at the model's smallest stride. Lower is better.

    A scene that ends sooner is scored at one half, three quarters and all of its length, rounded down to the stride.
    The score is infinite only if the rollout diverges.
    """
    trial, batch = _prepared(dataset, min(model.strides))
    try:
        positions = in_one_list(rollout(model, batch, trial.num_entries), "positions")
    except Diverged:
        return math.inf
    except InputError:
        check_scenes(model, dataset)  # The rollout knows a scene only by its number.
        raise
    entries = np.maximum(trial.warmup, np.array([[2], [3], [4]]) * trial.last_entries // 4)
    errors = position_rmse(positions, trial.truth.positions, trial.bodies)
    return float(np.take_along_axis(errors, entries, axis=0).mean())


def check_scenes(model: Model, dataset: Dataset) -> None:
    """Fails as `selection_score` would on these scenes, but computes nothing with the weights."""
    trial, batch = _prepared(dataset, min(model.strides))
    with naming(dataset.title):
        check_batch(model, batch, trial)


def _prepared(dataset: Dataset, stride: int) -> tuple[EvalCase, Batch]:
    prepared = _PREPARED.setdefault(dataset, {})
    if stride not in prepared:
        (trial,) = trials_of(dataset, [stride])
        prepared[stride] = trial, warmup_batches(dataset, [trial])[0]
    return prepared[stride]
