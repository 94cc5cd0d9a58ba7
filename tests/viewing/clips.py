"""A small clip, and a reader for what a page holds."""

import base64
import re

import msgspec
import numpy as np
import zstandard

from rigidformer_jax.engines import primitives
from rigidformer_jax.geometry.mesh import Mesh
from rigidformer_jax.viewing.clip import Clip, Track, colour_of


def small_clip(title="A clip", *, frames=5, true_frames=5):
    """A cube that falls in truth and hovers in the prediction, and a cloud of points that stands to its right."""
    positions = np.tile([[0.0, 0, 2.5], [2, 0, 1]], (frames, 1, 1))
    quaternions = np.tile([1.0, 0, 0, 0], (frames, 2, 1))
    fallen = positions.copy()
    fallen[:, 0, 2] = np.linspace(2.5, 0.5, frames)
    return Clip(
        title=title,
        shapes=(primitives.cube(), Mesh(1.5 * primitives.sphere().vertices)),
        prediction=Track("Guess", positions, quaternions),
        truth=Track("Fact", fallen[:true_frames], quaternions[:true_frames]),
        warmup_frames=2,
        seconds_per_frame=5 / 240,
    )


def where(picture, body):
    """The mean row and column of a body's pixels, known by their hue, or None."""
    pixels, colour = np.asarray(picture, float), np.array(colour_of(body), float)
    pixels, colour = pixels - pixels.mean(axis=-1, keepdims=True), colour - colour.mean()
    strength = np.linalg.norm(pixels, axis=-1)
    found = np.argwhere((strength > 50) & (pixels @ colour > 0.97 * strength * np.linalg.norm(colour)))
    return found.mean(axis=0) if len(found) > 10 else None


def messages(page):
    """The player's recording, as pairs of a time and a message."""
    packed = base64.b64decode(re.search('__VISER_EMBED_DATA__="(.*?)"', page.read_text(encoding="utf-8"))[1])
    content = zstandard.decompress(packed[8:])
    return msgspec.msgpack.decode(content[8 : 8 + int.from_bytes(content[:8], "little")])["messages"]


def kinds(page, track):
    created = {each["name"]: each["type"] for _, each in messages(page) if "props" in each}
    return [kind for name, kind in created.items() if name.startswith(f"/{track}/body")]


def assert_plays(page, track, positions, *, body=0):
    """The page moves a body along `positions`, up to the stage's shift and scale."""
    moves = (each for _, each in messages(page) if each["type"] == "SetPositionMessage")
    shown = np.array([each["position"] for each in moves if each["name"] == f"/{track}/body {body}"])
    assert shown.shape == positions.shape
    shown, expected = shown - shown[0], positions.astype(float) - positions[0]
    np.testing.assert_allclose(shown / np.abs(shown).max(), expected / np.abs(expected).max(), atol=1e-4)
