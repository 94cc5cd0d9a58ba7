"""Makes recordings of CSV files, with what a setup file says about their bodies and their world."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rigidformer_jax.data.importing.checks import ConventionError, check_recording
from rigidformer_jax.data.importing.csv_header import METRES, SECONDS
from rigidformer_jax.data.importing.csv_poses import Conventions, read_poses
from rigidformer_jax.data.importing.readers import from_arrays, read_json, without_suffix
from rigidformer_jax.data.importing.resampling import MAX_GAP, Samples, check_gaps, resample
from rigidformer_jax.engines.recording import BODY_DETAILS, PROPERTIES, Environment, Recording
from rigidformer_jax.errors import InputError, naming
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.scene.checks import as_array, refuse_near_misses, shaped

SETUP = "setup.json"
CSV_SUFFIXES = (".csv", ".tsv", ".txt")

_CHOICES = {"length_unit": list(METRES), "time_unit": list(SECONDS), "up": ["y", "z"]}
_BODY_KEYS = ("shape", *PROPERTIES, "centre_of_mass", "inertia", "kinematic")
_KEYS = (*_BODY_KEYS, "bodies", *Environment._fields, *_CHOICES, "max_gap")
_EXAMPLE = {"shape": "cube", "mass": 0.37, "friction": 0.2, "restitution": 0.1}


class Take(NamedTuple):
    """A file's bodies, before they are resampled."""

    path: Path
    bodies: list[Samples]
    arrays: dict[str, Any]  # those of an `.npz` recording, but for the poses and their rate
    states_up: bool

    def recording(self, frame_rate: float) -> Recording:
        with naming(self.path):
            positions, quaternions = resample(self.bodies, frame_rate)
            arrays = self.arrays | {"positions": positions, "quaternions": quaternions, "frame_rate": frame_rate}
            return from_arrays(arrays, without_suffix(self.path).name)

    def check(self, recording: Recording, meshes: Mapping[str, Mesh]) -> str | None:
        """As `check_recording`. Trackers differ in their axes, so a doubt is an error until the setup states them."""
        try:
            if (warning := check_recording(recording, meshes)) and not self.states_up:
                raise ConventionError(warning)
        except ConventionError as error:
            raise InputError(
                f'{error} The setup file takes "floor_height", "gravity", "length_unit", and "up" as "y" or "z".'
            ) from None
        return warning


def find_setup(path: Path, root: Path) -> Path | None:
    """The nearest one, from the file's own folder up to `root`."""
    folders = (folder for folder in Path(os.path.abspath(path)).parents if folder.is_relative_to(root))
    return next((folder / SETUP for folder in folders if (folder / SETUP).is_file()), None)


def read_take(path: Path, setup_path: Path | None, *, quaternions: str | None, frame_rate: float | None) -> Take:
    with naming(setup_path):
        setup = {} if setup_path is None else _read_setup(setup_path)
    listed = setup.get("bodies", {})
    conventions = Conventions(
        quaternions=quaternions, frame_rate=frame_rate, **{key: setup.get(key) for key in _CHOICES}
    )
    with naming(path):
        unwanted = [name for name, entry in listed.items() if entry is None]
        bodies = read_poses(path, conventions, wanted=listed, unwanted=unwanted)
        if setup_path is None:
            example = _EXAMPLE if len(bodies) == 1 else {"bodies": dict.fromkeys(bodies, _EXAMPLE)}
            raise InputError(
                f"a CSV holds only poses. Put the rest in a {SETUP} beside it, or name one with --setup, such as "
                f"{json.dumps(example | {'gravity': 9.81, 'floor_height': 0})}. The shape is the name of a mesh file."
            )
        for name, samples in bodies.items():
            with naming(name and f"body {name!r}"):
                check_gaps(samples, setup.get("max_gap", MAX_GAP))
        bodies = {name: bodies[name] for name in (*listed, *bodies) if name in bodies}
        with naming(setup_path):
            described = [_body(name, setup) for name in bodies]
    arrays = {key: setup[key] for key in Environment._fields if key in setup}
    arrays |= {key: [body[key] for body in described] for key in ("shape", *PROPERTIES)}
    for key, shape in BODY_DETAILS.items():
        if any(key in body for body in described):
            absent = np.full(shape, False if key == "kinematic" else np.nan)
            arrays[key] = [body.get(key, absent) for body in described]
    return Take(path, list(bodies.values()), arrays, "up" in setup)


def _read_setup(path: Path) -> dict[str, Any]:
    setup = _entries(read_json(path), _KEYS)
    for key, choices in _CHOICES.items():
        if key in setup and setup[key] not in choices:
            raise InputError(f"its {key} is {setup[key]!r}, and not one of {', '.join(choices[:5])}.")
    if not shaped(setup.get("max_gap", MAX_GAP), (), "max_gap") > 0:
        raise InputError("its max_gap must be a positive number of seconds.")
    if not isinstance(setup.get("bodies", {}), dict):
        raise InputError(f"`bodies` must list them by name, as in {json.dumps({'cube': _EXAMPLE})}.")
    return setup


def _entries(content: Any, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"it must be a JSON object, such as {json.dumps(_EXAMPLE)}.")
    refuse_near_misses(content, known)
    if unknown := [key for key in content if key not in known]:
        raise InputError(f"the key {unknown[0]!r} is unknown. The keys are {', '.join(known)}.")
    return {key: value for key, value in content.items() if value is not None}


def _body(name: str, setup: Mapping[str, Any]) -> dict[str, Any]:
    """Its own entry, and for what that lacks, the values that are given for all bodies."""
    listed = {key: entry for key, entry in setup.get("bodies", {}).items() if entry is not None}
    if not name and len(listed) == 1:
        (name,) = listed
    if listed and name not in listed:
        raise InputError(
            f'`bodies` lists {", ".join(listed)}, but not {name!r}. Describe it, or leave it out with "{name}": null.'
            if name
            else "`bodies` lists several, but the CSV does not name its one body. Add a column `body`."
        )
    with naming(name and f"body {name!r}"):
        body = {"size": 1, **({"shape": name} if name else {}), **setup, **_entries(listed.get(name, {}), _BODY_KEYS)}
        if missing := {key: value for key, value in _EXAMPLE.items() if key not in body}:
            raise InputError(f"it lacks {', '.join(missing)}. Add, for example, {json.dumps(missing)[1:-1]}.")
        if not isinstance(body["shape"], str):
            raise InputError(f"its shape is {body['shape']!r}, but it must be the name of a mesh file.")
        if "inertia" in body and (moments := as_array(body["inertia"], "inertia")).shape in ((), (3,)):
            body["inertia"] = moments * np.eye(3)
        if "centre_of_mass" in body:
            body["centres_of_mass"] = shaped(body["centre_of_mass"], (3,), "centre_of_mass")
        for key, shape in (dict.fromkeys(PROPERTIES, ()) | BODY_DETAILS).items():
            if key in body:
                shaped(body[key], shape, key)
    return body
