"""Where the author's model shows each of our stages."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rigidformer_jax.errors import require
from rigidformer_jax.networks.rigidformer.config import LAYERS, REGISTERS, SCALES

torch = require("torch", extra="porting")

# From a module's arguments, keyword arguments and result.
Pick = Callable[[Any, Any, Any], Any]


def _result(_args: Any, _kwargs: Any, result: Any) -> Any:
    return result


def _argument(args: Any, _kwargs: Any, _result: Any) -> Any:
    return args[0]


def _stages() -> Iterator[tuple[str, str, Pick]]:
    encoder = "shared_obj_encoder"
    yield "features", encoder, lambda args, kwargs, _: torch.cat([*args, kwargs["phys_params"]], dim=-1)
    yield "vertex_features", encoder, lambda _, __, result: result[1].transpose(1, 2)
    yield "pooled", f"{encoder}.hierarchical_proj", _argument
    yield "latent", f"{encoder}.hierarchical_proj", _result
    yield "tokens", "encoder_film", _result
    yield "avp", "avp", _result
    for depth in range(LAYERS):
        layer = f"decoder.layers.{depth}"
        yield f"decoder_layer{depth}", layer, lambda _, __, result: result[1][:, REGISTERS:]
        # Nothing reads the last layer's registers, so our side does not compute them.
        if depth < LAYERS - 1:
            yield f"registers_layer{depth}", layer, lambda _, __, result: result[1][:, :REGISTERS]
    yield "decoder_final", "decoder", lambda _, __, result: result[1][-1]
    yield "query", "predictor.query_proj", _result
    yield "scale0_after_cross", "predictor.post_attn_norms.0", _result
    yield "scale0_after_within", "predictor.self_attn_post_norms.0", _result
    for index in range(SCALES):
        yield f"scale{index}", f"predictor.cross_obj_post_norms.{index}", _result
    yield "head_hidden", "predictor.fusion_out", _argument
    yield "accel", "predictor", _result


@contextlib.contextmanager
def recording(model: Any) -> Iterator[dict[str, list[np.ndarray]]]:
    """Collects each stage, in the network's order, once for each step."""
    recorded: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def keep(steps: list[np.ndarray], pick: Pick) -> Callable[..., None]:
        return lambda _, *call: steps.append(pick(*call).detach().numpy().copy())

    with contextlib.ExitStack() as hooks:
        for name, module, pick in _stages():
            hook = keep(recorded[name], pick)
            hooks.enter_context(model.get_submodule(module).register_forward_hook(hook, with_kwargs=True))
        yield recorded
