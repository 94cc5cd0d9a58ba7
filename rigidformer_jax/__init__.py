"""RigidFormer in JAX. Names load on first use, so that importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rigidformer_jax.api import load
    from rigidformer_jax.data.dataset import open_dataset
    from rigidformer_jax.dynamics.pure import Start, pure_rollout
    from rigidformer_jax.dynamics.rollout import rollout
    from rigidformer_jax.errors import InputError
    from rigidformer_jax.networks.model import Model
    from rigidformer_jax.scene.scene import Scene
    from rigidformer_jax.viewing.rollouts import write_viewer

__all__ = ["InputError", "Model", "Scene", "Start", "load", "open_dataset", "pure_rollout", "rollout", "write_viewer"]

_MODULES = {
    "InputError": "errors",
    "Model": "networks.model",
    "Scene": "scene.scene",
    "Start": "dynamics.pure",
    "load": "api",
    "open_dataset": "data.dataset",
    "pure_rollout": "dynamics.pure",
    "rollout": "dynamics.rollout",
    "write_viewer": "viewing.rollouts",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
