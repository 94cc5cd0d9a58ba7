"""Reads `--config` and the `--config.a.b=value` flags after it. Every value that the user states is used or refused."""

import ast
import difflib
import functools
import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.data.dataset import available_splits
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.presets import FILES, PRESETS, from_file
from rigidformer_jax.training.recipe import SECTION_CHOICES, flat, keys_of
from rigidformer_jax.training.run_folder import read_record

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
    values, stated = _from_file(FILES.get(source, Path(source)))
    flags = dict(_flags(overrides))
    # A flag that chooses anew keeps the keys that the two choices share.
    like = _template(values | {key: flags[key] for key in SECTION_CHOICES if key in flags})
    values = {key: values.get(key, default) for key, default in like.items()}
    for key, text in flags.items():
        if key not in values:
            raise _unknown(key, list(values))
        values[key] = _parse(text, like=values[key], key=key)
    stated |= flags.keys()

    config = ConfigDict(unflatten_dict(values, sep="."))
    data = config.data
    # A preset's limit is for the scenes that it fetches, and must not cut the user's own short.
    if "data.limit" not in stated and data.dir and available_splits(data.dir, data.name.split(",")[0]):
        data.limit = 0
    if config.init_from and starting_model:
        for name, value in starting_model(config).items():
            if config.model[name] != value and (name == "kind" or f"model.{name}" in stated):
                what = f"is a {value} network" if name == "kind" else f"has model.{name} {value}"
                raise InputError(f"{config.init_from} {what}, but this config asks for {config.model[name]}.")
            config.model[name] = value
    return config


@functools.cache
def _presets() -> list[Values]:
    return [flat(preset()) for preset in PRESETS.values()]


def _template(values: Mapping[str, Any]) -> Values:
    """The keys of a config with these choices, each with its value in the first preset that has it."""
    keys = keys_of(values)
    return {key: value for preset in reversed(_presets()) for key, value in preset.items() if key in keys}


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


def _from_file(path: Path) -> tuple[Values, set[str]]:
    """A file's values, and the keys of those that are its own. A Python file has the others from a preset."""
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor one of the presets {', '.join(PRESETS)}.")
    is_json = path.suffix.lower() == ".json"
    given = _from_json(path) if is_json else _from_python(path)
    with naming(path):
        like = _template(given)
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


def _from_json(path: Path) -> Values:
    try:
        content = json.loads(path.read_bytes())
        values = flatten_dict(content, sep=".")
    except (ValueError, AssertionError) as error:
        raise InputError(f"{path} does not hold a config as JSON ({error}).") from None
    return flatten_dict(read_record(path)["config"], sep=".") if "format_version" in values else values


def _from_python(path: Path) -> Values:
    try:
        config = from_file(path)
    except Exception as error:
        raise InputError(f"{path}: its get_config() could not be run ({type(error).__name__}: {error}).") from None
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path}: get_config() must return a ConfigDict, such as one of rigidformer_jax.presets.")
    return flat(config)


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
    if isinstance(like, tuple) and (items := value if isinstance(value, tuple | list) else [value]):
        return tuple(_typed(item, like=like[0], key=key) for item in items)
    if isinstance(value, bool) == isinstance(like, bool) and isinstance(value, _ACCEPTED.get(type(like), type(like))):
        return type(like)(value)
    raise InputError(f"{key} is {value!r}, but it needs a value like {like!r}.")
