"""Reads `--config` and the `--config.a.b=value` flags after it."""

import ast
import difflib
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rigidformer_jax.errors import InputError
from rigidformer_jax.presets import PRESETS


def read_config(source: str, overrides: Sequence[str]) -> ConfigDict:
    """`source` is a preset's name, or a Python file with a `get_config()`."""
    config = PRESETS[source]() if source in PRESETS else _from_file(Path(source))
    values, flags = flatten_dict(config.to_dict(), sep="."), list(overrides)
    while flags:
        flag, has_value, text = flags.pop(0).partition("=")
        if not flag.startswith("--config.") or not (has_value or flags):
            raise InputError(f"cannot read {flag}. A setting is changed with --config.a.b=value.")
        key = flag.removeprefix("--config.")
        if key not in values:
            raise _unknown(key, list(values))
        value = _parse(text if has_value else flags.pop(0), like=values[key], flag=flag)
        config.update_from_flattened_dict({key: value})
    return config


def _unknown(key: str, known: list[str]) -> InputError:
    similar = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known)
    return InputError(f"there is no setting {key}." + (f" Did you mean {similar[0]}?" if similar else ""))


def _from_file(path: Path) -> ConfigDict:
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor one of the presets {', '.join(PRESETS)}.")
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:
        raise InputError(f"{path}: its get_config() could not be run ({type(error).__name__}: {error}).") from None
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path}: get_config() must return a ConfigDict, such as one of rigidformer_jax.presets.")

    # A misspelt key would otherwise be a new one that nothing reads.
    given = flatten_dict(config.to_dict(), sep=".")
    presets = [flatten_dict(preset().to_dict(), sep=".") for preset in PRESETS.values()]
    known = next((keys for keys in presets if keys["model.kind"] == given.get("model.kind")), presets[0])
    if missing := sorted(known.keys() - given.keys()):
        raise InputError(f"{path}: the config lacks {missing[0]}. Start from one of rigidformer_jax.presets.")
    if extra := sorted(given.keys() - known.keys()):
        raise InputError(f"{path}: {_unknown(extra[0], list(known))}")
    return config


def _parse(text: str, *, like: Any, flag: str) -> Any:
    try:
        if isinstance(like, tuple):
            value = ast.literal_eval(text)
            items = tuple(value) if isinstance(value, tuple | list) else (value,)
            return tuple(type(like[0])(str(item)) for item in items)
        return type(like)(text)
    except (ValueError, SyntaxError):
        raise InputError(f"{flag} is {text!r}, but it needs a value like {like!r}.") from None
