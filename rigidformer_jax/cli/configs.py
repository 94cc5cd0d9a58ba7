"""Reads `--config` and the `--config.a.b=value` flags after it. Every value that the user states is used or refused."""

import ast
import dataclasses
import difflib
import functools
import importlib.machinery
import json
import numbers
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.data.dataset import available_splits
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.networks.model import NETWORKS
from rigidformer_jax.presets import FILES, PRESETS, from_file
from rigidformer_jax.training.recipe import SECTION_CHOICES, chosen, flat, is_custom, keys_of
from rigidformer_jax.training.run_folder import DEFAULTS, read_record

Values = dict[str, Any]  # by dotted key

_ACCEPTED: dict[type, Any] = {int: numbers.Integral, float: numbers.Real, tuple: ()}


def read_config(
    source: str, overrides: Sequence[str], starting_model: Callable[[ConfigDict], Mapping[str, Any]] | None = None
) -> ConfigDict:
    """The config that a run will use and record.

    Args:
        source: a preset's name, a Python file with a `get_config()`, a run's record, or what `--print-config` wrote.
        starting_model: gives the `model` section of a config's `init_from`.
    """
    flags = dict(_flags(overrides))
    path = FILES.get(source, Path(source))
    config, stated = _with_flags(*_from_file(path, flags), flags)
    if config.init_from and starting_model:
        start = starting_model(config)
        if path.resolve() == FILES["finetune"].resolve():  # Its values depend on the kind of network.
            own = NETWORKS.get(start["kind"]) or chosen("model.kind", config.model.kind)
            kind = next((name for name, base in NETWORKS.items() if issubclass(own, base)), own.kind)
            config, stated = _with_flags(flat(PRESETS["finetune"](kind)), set(), flags)
        for name, value in start.items():
            if name == "kind" and is_custom("model.kind", config.model.kind):
                continue  # The weights were loaded into that class.
            if config.model[name] != value and (name == "kind" or f"model.{name}" in stated):
                what = f"is a {value} network" if name == "kind" else f"has model.{name} {value}"
                raise InputError(f"{config.init_from} {what}, but this config asks for {config.model[name]}.")
            config.model[name] = value
    return config


def _with_flags(values: Values, stated: set[str], flags: Mapping[str, str]) -> tuple[ConfigDict, set[str]]:
    # A flag that chooses anew keeps the keys that the two choices share.
    like = _template(values | {key: flags[key] for key in SECTION_CHOICES if key in flags})
    values = {key: values.get(key, default) for key, default in like.items()}
    for key, text in flags.items():
        if key not in values:
            raise _unknown(key, list(values))
        values[key] = _parse(text, like=values[key], key=key)
    stated |= flags.keys()

    config = ConfigDict({"extra": {}} | unflatten_dict(values, sep="."))
    data = config.data
    # A preset's limit is for the scenes that it fetches, and must not cut the user's own short.
    if "data.limit" not in stated and data.dir and available_splits(data.dir, data.name.split(",")[0]):
        data.limit = 0
    return config, stated


@functools.cache
def _presets() -> list[Values]:
    return [flat(preset()) for preset in PRESETS.values()]


def _template(values: Mapping[str, Any]) -> Values:
    """The keys of a config with these choices, each with its value in the first preset that has it."""
    keys = keys_of(values)
    like = {key: value for preset in reversed(_presets()) for key, value in preset.items() if key in keys}
    # The user's own keys have the type of their values.
    own = _model_defaults(values) | {key: tuple(x) if isinstance(x, list) else x for key, x in values.items()}
    for key in sorted(keys - like.keys()):
        if not all(isinstance(x, bool | int | float | str) for x in np.ravel(np.array(own.get(key), object))):
            raise InputError(f"{key} is {own.get(key)!r}, but it must be a number, a switch, text or a list of those.")
        like[key] = own[key]
    return like


def _model_defaults(values: Mapping[str, Any]) -> Values:
    """What a config may leave out: the depth, and a custom network's own settings."""
    fields = dataclasses.fields(chosen("model.kind", values.get("model.kind")).config_type)
    defaults = {f"model.{each.name}": each.default for each in fields if each.default is not dataclasses.MISSING}
    return {
        key: x for key, x in defaults.items() if key == "model.depth" or not any(key in each for each in _presets())
    }


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    left = list(arguments)
    while left:
        flag, has_value, text = left.pop(0).partition("=")
        if not flag.startswith("--config.") or not (has_value or left):
            raise InputError(f"cannot read {flag}. A setting is changed with --config.a.b=value.")
        yield flag.removeprefix("--config."), text if has_value else left.pop(0)


def _unknown(key: str, known: list[str]) -> InputError:
    similar = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known)
    return InputError(f"there is no setting {key}." + (f" Did you mean {similar[0]}?" if similar else ""))


def _from_file(path: Path, flags: Mapping[str, str]) -> tuple[Values, set[str]]:
    """A file's values, and the keys of those that are its own. A Python file has the others from a preset."""
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor one of the presets {', '.join(PRESETS)}.")
    is_json = path.suffix.lower() == ".json"
    given = _from_json(path, flags) if is_json else _from_python(path)
    with naming(path):
        like, given = _template(given), DEFAULTS | _model_defaults(given) | given
        # A misspelt key would otherwise be a new one that nothing reads.
        if extra := sorted(given.keys() - like.keys()):
            raise _unknown(extra[0], list(like))
        if missing := sorted(like.keys() - given.keys()):
            raise InputError(f"the config lacks {missing[0]}. `--print-config` shows a whole one.")
        values = {key: _typed(value, like=like[key], key=key) for key, value in given.items()}
    if is_json:
        return values, set(values)

    def inherited(prefix: str) -> bool:
        return any(all(each.get(key) == values[key] for key in values if key.startswith(prefix)) for each in _presets())

    return values, {key for key in values if not inherited("model." if key.startswith("model.") else key)}


def _from_json(path: Path, flags: Mapping[str, str]) -> Values:
    try:
        content = json.loads(path.read_bytes())
        values = flatten_dict(content, sep=".")
    except (ValueError, AssertionError) as error:
        raise InputError(f"{path} does not hold a config as JSON ({error}).") from None
    if "format_version" not in values:
        return values
    values = flatten_dict(read_record(path)["config"], sep=".")
    if unstated := [f"--config.{key}={x}" for key, x in values.items() if is_custom(key, x) and flags.get(key) != x]:
        raise InputError(
            f"{path} names code, and a run's record never makes code run. Give the config file instead, of which the "
            f"run folder has a copy, or name that code yourself: {' '.join(unstated)}"
        )
    return values


def _from_python(path: Path) -> Values:
    try:
        config = from_file(path)
    except Exception as error:
        raise InputError(f"{path}: its get_config() could not be run ({type(error).__name__}: {error}).") from None
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path}: get_config() must return a ConfigDict, such as one of rigidformer_jax.presets.")
    values = flat(config)
    # The modules that it names may lie beside it, and one may be the file itself.
    if path not in FILES.values():
        sys.path.append(str(path.absolute().parent))
    if any(is_custom(key, name) and name.startswith(f"{path.stem}:") for key, name in values.items()):
        loader = importlib.machinery.SourceFileLoader(path.stem, str(path.absolute()))
        module = sys.modules[path.stem] = types.ModuleType(path.stem)
        module.__file__ = loader.path
        loader.exec_module(module)
    return values


def _parse(text: str, *, like: Any, key: str) -> Any:
    if isinstance(like, str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if isinstance(like, bool) else text)
    except (ValueError, SyntaxError):
        value = text
    return _typed(value, like=like, key=key)


def _typed(value: Any, *, like: Any, key: str) -> Any:
    """`value` in the type of `like`, if that loses nothing."""
    if like == () == tuple(np.ravel(value)):
        return ()
    if isinstance(like, tuple) and like and (items := value if isinstance(value, tuple | list) else [value]):
        return tuple(_typed(item, like=like[0], key=key) for item in items)
    if isinstance(value, bool) == isinstance(like, bool) and isinstance(value, _ACCEPTED.get(type(like), type(like))):
        return type(like)(value)
    raise InputError(f"{key} is {value!r}, but it needs a value like {like!r}.")
