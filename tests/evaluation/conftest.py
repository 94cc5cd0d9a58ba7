import pytest

from porting.keys import to_ours
from rigidformer_jax.data.dataset import Dataset
from rigidformer_jax.data.manifest import Origin
from rigidformer_jax.networks.model import Model
from rigidformer_jax.networks.rigidformer.network import RigidFormer
from tests.golden import CONFIGS, recipe_state
from tests.recordings import MESHES


@pytest.fixture(scope="session")
def small_model():
    network = RigidFormer.of(CONFIGS["small"], to_ours(recipe_state("small"), CONFIGS["small"]))
    return Model(network, (1, 5, 10), 240.0, "synthetic")


@pytest.fixture(scope="session")
def dataset_of():
    def make(*recordings, meshes=MESHES, name="own", split="test", source="procedural"):
        return Dataset(name, split, recordings, meshes, Origin(source))

    return make
