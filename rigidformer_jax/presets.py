"""The files of `configs/`, by name: `presets.movi_a_fast()` gives a fresh config."""

import functools
import runpy
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

# A wheel has the folder inside the package, and a clone beside it.
_INSIDE = Path(__file__).with_name("configs")
_FOLDER = _INSIDE if _INSIDE.is_dir() else _INSIDE.parent.with_name("configs")


def from_file(path: Path, *arguments: str) -> ConfigDict:
    return runpy.run_path(str(path), run_name=path.stem)["get_config"](*arguments)


# Listed, so that a user's own file in a clone's `configs/` is not taken for a preset.
FILES = {
    name: _FOLDER / f"{name}.py"
    for name in (
        *("movi_a_fast", "movi_b_fast", "movi_sphere_fast", "small", "small_finetune"),
        *("movi_a", "movi_b", "movi_sphere", "tiny", "compact", "quickstart", "completion", "finetune"),
    )
}
PRESETS: dict[str, Callable[..., ConfigDict]] = {
    name: functools.partial(from_file, path) for name, path in FILES.items()
}


def __getattr__(name: str) -> Callable[..., ConfigDict]:
    if name not in PRESETS:
        raise AttributeError(f"there is no preset {name!r}")
    return PRESETS[name]
