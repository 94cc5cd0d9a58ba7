"""RigidFormer in JAX. Names load on first use, so that importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rigidformer_jax.api import load as load
    from rigidformer_jax.data.dataset import open_dataset as open_dataset
    from rigidformer_jax.dynamics.pure import Start as Start
    from rigidformer_jax.dynamics.pure import pure_rollout as pure_rollout
    from rigidformer_jax.dynamics.rollout import rollout as rollout
    from rigidformer_jax.dynamics.step import reset as reset
    from rigidformer_jax.dynamics.step import step as step
    from rigidformer_jax.errors import InputError as InputError
    from rigidformer_jax.networks.model import Model as Model
    from rigidformer_jax.scene.environment import Floor as Floor
    from rigidformer_jax.scene.scene import Scene as Scene
    from rigidformer_jax.viewing.rollouts import write_viewer as write_viewer
    from rigidformer_jax.world.world import Control as Control
    from rigidformer_jax.world.world import State as State
    from rigidformer_jax.world.world import World as World

_NAMES = {
    "api": ["load"],
    "data.dataset": ["open_dataset"],
    "dynamics.pure": ["Start", "pure_rollout"],
    "dynamics.rollout": ["rollout"],
    "dynamics.step": ["reset", "step"],
    "errors": ["InputError"],
    "networks.model": ["Model"],
    "scene.environment": ["Floor"],
    "scene.scene": ["Scene"],
    "viewing.rollouts": ["write_viewer"],
    "world.world": ["Control", "State", "World"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
