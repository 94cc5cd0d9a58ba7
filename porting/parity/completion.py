"""The completion network on both sides: the thinning of seen points, the surface, the loss and its gradient."""

from typing import Any, cast
from unittest import mock

import jax
import numpy as np

from porting.author import Author, torch
from porting.checkpoint import TorchCheckpoint
from porting.completion import completion_state
from porting.parity.results import Row
from rigidformer_jax.geometry.camera import MOST_POINTS
from rigidformer_jax.geometry.thinning import thin
from rigidformer_jax.networks.completion.complete import predict_surfaces
from rigidformer_jax.networks.completion.network import Completion, chamfer_terms
from rigidformer_jax.networks.network import Mode

# In metres. The gradient's is relative, and leaves room for a nearest point or a maximum that rounding decides.
_SURFACE, _LOSS, _GRADIENT = 1e-5, 1e-6, 2e-3
_EYE = np.array([7.0, -6.0, 6.0])


def completion_rows(author: Author, checkpoint: TorchCheckpoint) -> list[Row]:
    network, (views, code) = cast(Completion, checkpoint.model.network), author.completion_modules()
    net = code.CompletionNet(**checkpoint.config["net"])
    net.load_state_dict({key: torch.tensor(tensor) for key, tensor in checkpoint.state.items()}, strict=True)

    clouds, surfaces = _bodies()
    orders = views.farthest_point_orders(clouds, MOST_POINTS)
    unlike = np.concatenate([ours != theirs for ours, theirs in zip(thin(clouds), orders, strict=True)]).mean()
    clouds = [cloud[order] for cloud, order in zip(clouds, orders, strict=True)]
    with mock.patch.object(code, "load_completion", return_value=(net.eval(), {})):
        theirs = np.stack(code.Completer("", network.config.input_points).complete(clouds, _EYE))
    ours = predict_surfaces(network, clouds, np.tile(_EYE, (len(clouds), 1)))
    size = float(np.abs(theirs - theirs.mean(axis=1, keepdims=True)).max())
    return [
        Row("completion", "point order", 1.0, float(unlike), 0.0),
        Row("completion", "surface", size, float(np.abs(ours - theirs).max()), _SURFACE * max(1, size)),
        *_training_rows(network, net, code, surfaces),
    ]


def _bodies() -> tuple[list[np.ndarray], np.ndarray]:
    """Ellipsoids: the seen sides, of few points and of many, and the whole surfaces about their middles."""
    random, clouds, surfaces = np.random.default_rng(0), [], []
    for count in (16, 100, 700, 2048):
        unit, middle = random.standard_normal((5000, 3)), random.uniform((-4, -4, 1), (4, 4, 4))
        surface = unit / np.linalg.norm(unit, axis=1, keepdims=True) * random.uniform(0.3, 0.8, 3)
        clouds.append(middle + surface[unit @ (_EYE - middle) > 0][:count])
        surfaces.append(surface[:1024])
    return clouds, np.array(surfaces, np.float32)


def _training_rows(network: Completion, net: Any, code: Any, surfaces: np.ndarray) -> list[Row]:
    seen, real = surfaces[:, :64] * np.float32(0.9), np.arange(64) < np.array([[16], [40], [64], [64]])
    viewpoint = np.random.default_rng(1).uniform(0.2, 1.2, (len(seen), 3)).astype(np.float32)
    # In float64, since torch's distances come from a matrix product, which loses half the digits.
    predicted = net(*map(torch.tensor, (seen, real, viewpoint))).double()
    theirs = torch.add(*code.chamfer(predicted, torch.tensor(surfaces).double())).mean()
    theirs.backward()

    def loss(network: Completion) -> jax.Array:
        there, back = chamfer_terms(network.surface(seen, real, viewpoint, Mode("highest")), surfaces)  # type: ignore[arg-type]
        return (there + back).mean()

    ours, gradients = jax.jit(jax.value_and_grad(loss))(network)
    state, expected = completion_state(gradients), {key: x.grad.numpy() for key, x in net.named_parameters()}
    errors = [np.linalg.norm(state[key] - x) / (np.linalg.norm(x) + 1e-30) for key, x in expected.items()]
    return [
        Row("completion", "loss", theirs.item(), abs(float(ours) - theirs.item()), _LOSS * max(1, theirs.item())),
        Row("completion", "gradient (relative)", 1.0, float(max(errors)), _GRADIENT),
    ]
