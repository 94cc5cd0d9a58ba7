"""The one exception that stands for a mistake which the user can put right."""

import contextlib
import importlib
import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# What the extras of pyproject.toml install. This project's own name is not on PyPI, so a hint must not ask for it.
EXTRAS = {
    "newton": ["newton>=1.9,<2"],
    "video": ["imageio-ffmpeg>=0.5"],
    "pybullet": ["pybullet>=3.2.6"],
    "partial": ["embreex>=4.4"],
    "porting": ["torch>=2.6"],
    "parity": ["torch>=2.6", "roma", "einops", "tqdm", "PyYAML"],
}


class InputError(ValueError):
    """Bad input or a missing requirement. The command line prints the message without a traceback."""


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts `source`, such as a file or a scene, if there is one, in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        name = str(source).replace("\n", "\\n")
        raise InputError(f"{name}: {error}" if source else str(error)) from None


def check_format_version(version: int, known: int) -> None:
    if version > known:
        raise InputError(f"format version {version} is newer than {known}. Upgrade rigidformer-jax.")


def check_model_size(name: str, value: object) -> None:
    if not (isinstance(value, int) and value > 0):
        raise InputError(f"model.{name} is {value!r}, but it must be a positive whole number.")


def install_line(extra: str) -> str:
    """The command that adds this extra's packages to the environment that is running."""
    return shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])


def import_named(name: str) -> Any:
    """The object "module:name". The module is installed, in the current folder, or beside a config file."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"{name} cannot be imported ({type(error).__name__}: {error}).") from None


def require(module: str, *, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"this needs {error.name}. Run: {install_line(extra)}") from None
