"""The author's side of the comparison, on the CPU."""

import contextlib
import copy
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np

from porting.author import Author, author_batch, torch
from porting.keys import KEYS
from porting.parity.results import LOSSES, ROLLOUT_STEPS, UPDATES, WARMUP_FRAMES, Arrays, Results, Updates
from porting.parity.scenes import Fields
from porting.parity.ties import Choices, Referee
from rigidformer_jax.errors import InputError
from rigidformer_jax.networks.rigidformer.config import LAYERS, REGISTERS, SCALES
from rigidformer_jax.scene.checks import ANCHORS

# Takes a stage from a module's arguments, keyword arguments and result.
Pick = Callable[[Any, Any, Any], Any]


def run_theirs(
    author: Author, config: Mapping[str, Any], state: Mapping[str, np.ndarray], fields: Fields, *choices: Choices
) -> tuple[Results, dict[str, Referee]]:
    """`choices` are ours from the true frames and during the rollout."""
    forced, free = choices
    referees = {"stages": Referee(forced), "rollout": Referee(free), "updates": Referee(forced)}
    with _quietly(author):
        model = author.model(_with_recipe(config, author.recipe()), state)
        with _refereed(author, referees["stages"]):
            stages = _stages(model, fields)
        with _refereed(author, referees["rollout"]):
            rollout = _rollout(model, fields)
        with _refereed(author, referees["updates"]):
            updates = _updates(author, model, state, fields)
    return Results(stages, rollout, updates), referees


def _with_recipe(config: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The weights' own config, with the released values for what acts only in training."""
    merged = copy.deepcopy({**config, "training": recipe["training"]})
    merged["data"].pop("augmentation", None)
    model = merged["model"]
    model["intersection_handling"]["after_kabsch_loss"] = "rigid"
    model["encoder"]["freeze_bn_stats"] = False
    model.setdefault("transform", {})["if_roma"] = True
    return merged


@contextlib.contextmanager
def _quietly(author: Author) -> Iterator[None]:
    """Hides the author's prints and progress bars, and its warnings that there is no GPU."""
    try:
        hidden = io.StringIO()
        with (
            contextlib.redirect_stdout(hidden),
            contextlib.redirect_stderr(hidden),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except (AssertionError, AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{author.root}: the author's code stopped with {type(error).__name__}: {error}") from error


def _refereed(author: Author, referee: Referee) -> contextlib.AbstractContextManager[Any]:
    choose = author.train.distance_2_plane

    def settled(points: Any, *args: Any) -> Any:
        # In training, all steps come at once, one after the other along the batch.
        steps = (x.split(len(referee.choices.real)) for x in (points, choose(points, *args)))
        return torch.cat([torch.from_numpy(referee.settle(p.numpy(), e.numpy())) for p, e in zip(*steps, strict=True)])

    return mock.patch.object(author.train, "distance_2_plane", settled)


def _real(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """[scenes, steps, ...] with zeros for padding."""
    return np.where(np.expand_dims(mask[:, None], tuple(range(mask.ndim + 1, x.ndim))), x, 0)


def _result(_args: Any, _kwargs: Any, result: Any) -> Any:
    return result


def _argument(args: Any, _kwargs: Any, _result: Any) -> Any:
    return args[0]


def _hooks() -> Iterator[tuple[str, str, Pick]]:
    """Each of our stages, and the module of the author's model that shows it."""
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


def _stages(model: Any, fields: Fields) -> Arrays:
    def keep(steps: list[np.ndarray], pick: Pick) -> Callable[..., None]:
        return lambda _, *call: steps.append(pick(*call).detach().numpy().copy())

    recorded: dict[str, list[np.ndarray]] = {}
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for name, module, pick in _hooks():
            hook = keep(recorded.setdefault(name, []), pick)
            hooks.enter_context(model.get_submodule(module).register_forward_hook(hook, with_kwargs=True))
        output = model(author_batch(fields))
    bodies, points = fields["valid_obj_mask"], fields["valid_vtx_mask"][:, 0]
    stages = {}
    for name, steps in recorded.items():
        if name.startswith("registers"):
            stages[name] = np.stack(steps, axis=1)
            continue
        mask = points if name.endswith("features") else bodies
        anchors = (ANCHORS,) if name.startswith(("avp", "query", "scale", "head", "accel")) else ()
        stages[name] = _real(np.stack([step.reshape(*mask.shape, *anchors, -1) for step in steps], axis=1), mask)
    for name, key in (("anchors_raw", "obj_positions_norm"), ("anchors_rigid", "obj_positions_icp_norm")):
        stages[name] = _real(
            np.take_along_axis(output[key].numpy(), fields["anchor_idx"][:, None, ..., None], 3), bodies
        )
    return stages | {"positions": _real(output["obj_positions_ste"].numpy(), points)}


def _rollout(model: Any, fields: Fields) -> Arrays:
    warmup = min(WARMUP_FRAMES, fields["obj_positions"].shape[1])
    output = model.rollout(author_batch(fields), warmup + ROLLOUT_STEPS, warmup_frames=warmup)
    squared_stride = fields["skip_step_size"].reshape(-1, 1, 1, 1, 1) ** 2
    return {
        "accel": _real(output["obj_accelerations_anchor"].numpy() / squared_stride, fields["valid_obj_mask"]),
        "positions": _real(output["obj_positions"][:, warmup:].numpy(), fields["valid_vtx_mask"][:, 0]),
    }


def _updates(author: Author, model: Any, start: Mapping[str, np.ndarray], fields: Fields) -> Updates:
    # The two sides cannot draw the same masks. Two of the dropout rates are not in the config.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif hasattr(module, "drop_prob"):
            module.drop_prob = 0.0
    used = [key.theirs for key in KEYS]
    clip, gradient, losses, learning_rates = torch.nn.utils.clip_grad_norm_, {}, [], []
    norms: list[Any] = []

    def watched_clip(*args: Any, **kwargs: Any) -> Any:
        if not norms:
            gradient.update({key: x.grad.numpy().copy() for key, x in model.named_parameters() if key in used})
        norms.append(clip(*args, **kwargs))
        return norms[-1]

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(torch.nn.utils, "clip_grad_norm_", watched_clip):
        trainer = author.trainer(model, [author_batch(fields)], folder)
        for trainer.epoch in range(UPDATES):
            learning_rates.append(trainer.optimizer.param_groups[0]["lr"])
            means = trainer.train_epoch()
            losses.append([means[name] for name in LOSSES.values()])
            trainer.scheduler.step()
    weights, ema = (
        {key: state[key].numpy() - start[key] for key in used}
        for state in (model.state_dict(), trainer.ema.state_dict())
    )
    return Updates(np.array(losses), np.array(norms), np.array(learning_rates), gradient, weights, ema)
