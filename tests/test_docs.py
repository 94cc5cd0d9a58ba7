"""Runs every `python` and `bash` block of the docs, page by page and in order."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from rigidformer_jax.data.sources.prepare import simulate_dataset
from rigidformer_jax.networks.weights import save
from tests import golden, hub_server
from tests.models import converted, write_pth
from tests.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the pages take for granted."""
    folder = tmp_path_factory.mktemp("files")
    write_pth("small", folder / "model.pth")
    save(converted(), folder / "model.safetensors")
    np.savez(folder / "scene.npz", **golden.case("inputs", "trace"))
    simulate_dataset("movi_a", folder / "data", meshes=None, limit_per_split=2, workers=1)
    return folder


def run_command(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "rigidformer-jax" or [program, arguments[0]] == ["python", "-m"], line
    module, *arguments = ["rigidformer_jax", *arguments] if program == "rigidformer-jax" else arguments[1:]
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    monkeypatch.delitem(sys.modules, module if "." in module else "", raising=False)
    with pytest.raises(SystemExit) as ending:
        runpy.run_module(module, run_name="__main__")
    assert not ending.value.code, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_lead_somewhere(page, files, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    # The page on data makes its own.
    ignore = shutil.ignore_patterns("data") if page.name == "data.md" else None
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", ignore=ignore))
    with hub_server.offline(monkeypatch, tmp_path):
        for language, file, code in re.findall(r"^```(python|bash)(?: file=(\S+))?\n(.*?)^```", text, re.S | re.M):
            if file:
                Path(file).write_text(code)
            elif language == "python":
                exec(code, names)
            else:
                for line in code.replace("\\\n", " ").splitlines():
                    run_command(line, monkeypatch)
