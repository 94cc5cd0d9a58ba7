"""How near completed surfaces are to the true ones."""

import weakref

import jax
import numpy as np
from jaxtyping import Array

from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.sampling.surfaces import Records, SurfaceBatch
from rigidformer_jax.data.views.observing import Observer
from rigidformer_jax.errors import naming
from rigidformer_jax.networks.completion.complete import completion_network
from rigidformer_jax.networks.completion.network import Completion, chamfer_terms
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.network import Mode

_VIEWS, _SURFACE_POINTS, _BATCH = 4, 2048, 16
# Training asks after every epoch.
_RECORDS: weakref.WeakKeyDictionary[Dataset, dict[int, Records]] = weakref.WeakKeyDictionary()


def chamfer_distances(model: Model, dataset: Dataset) -> tuple[float, float]:
    """Scores completion weights on four clean views of each scene.

    Returns:
        The mean distance from a predicted point to the nearest of 2,048 on the true surface, and the same the other
        way, in m. Their sum is what training lowers.
    """
    network, known = completion_network(model), _RECORDS.setdefault(dataset, {})
    if (length := network.config.input_points) not in known:
        with naming(dataset.title):
            known[length] = Records.of(dataset, Observer(dataset).drawn(_VIEWS, seed=0), input_points=length)
    count = len(known[length].mesh)
    batches = np.resize(np.arange(count), (-(-count // _BATCH), _BATCH))
    terms = [_terms(network, known[length].batch(rows, 0 * rows, np.ones(_BATCH), _SURFACE_POINTS)) for rows in batches]
    there, back = np.concatenate(terms, axis=1)[:, :count].mean(axis=1).tolist()
    return there, back


@jax.jit
def _terms(network: Completion, batch: SurfaceBatch) -> tuple[Array, Array]:
    return chamfer_terms(network.surface(*batch[:3], Mode("highest")), batch.pose(batch.on_mesh))
