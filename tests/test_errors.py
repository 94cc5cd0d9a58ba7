import re
import shlex
import tomllib

import pytest

from rigidformer_jax.errors import InputError, require
from tests.programs import ROOT


def test_install_hints_name_this_python_and_the_packages_of_each_extra(monkeypatch):
    monkeypatch.setattr("sys.executable", "/my projects/.venv/bin/python")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    source = "".join(
        path.read_text() for folder in ("rigidformer_jax", "porting") for path in (ROOT / folder).rglob("*.py")
    )
    extras = set(re.findall(r"""(?:extra=|install_line\()["'](\w+)""", source))
    assert extras >= {"porting", "video"}
    for extra in extras:
        with pytest.raises(InputError, match="this needs absent_module. Run: ") as refusal:
            require("absent_module", extra=extra)
        command = shlex.split(str(refusal.value).partition("Run: ")[2])
        assert command == ["/my projects/.venv/bin/python", "-m", "pip", "install", *declared[extra]]
