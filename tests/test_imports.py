import ast
import tomllib

from tests import programs

# A module imports only from its own layer and from those before it.
LAYERS = [
    *("errors", "files", "garbage", "terminal", "jax_fixes", "backend", "geometry", "physics", "scene", "world"),
    *("networks", "dynamics", "engines", "data", "evaluation", "training", "viewing", "presets", "api", "demo", "cli"),
    *("train", "__main__", "__init__"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}".split(".") for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name.split(".") for name in node.names)


def test_imports_run_one_way():
    package = programs.ROOT / "rigidformer_jax"
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for top, *rest in imports(path):
            assert top != "torch", path
            assert top != "porting" or layer in ("api", "cli"), path
            assert top != "rigidformer_jax" or LAYERS.index(rest[0]) <= LAYERS.index(layer), (path, rest)


def test_a_wheel_holds_every_package_and_the_configs():
    settings = tomllib.loads((programs.ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    shipped = {settings["package-dir"].get(name, name.replace(".", "/")) for name in settings["packages"]}
    sources = (
        path for top in ("rigidformer_jax", "porting", "configs") for path in (programs.ROOT / top).rglob("*.py")
    )
    assert shipped == {path.parent.relative_to(programs.ROOT).as_posix() for path in sources}


def test_the_package_and_every_help_text_load_nothing_heavy(tmp_path):
    program = """
import contextlib, sys
from rigidformer_jax.cli.main import COMMANDS, main
for arguments in ([], *([name] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
print("loaded:", sorted({"jax", "torch", "pybullet", "newton", "viser", "matplotlib", "scipy"} & sys.modules.keys()))
"""
    assert "loaded: []" in programs.finish(programs.start(["-c", program], cwd=tmp_path))
