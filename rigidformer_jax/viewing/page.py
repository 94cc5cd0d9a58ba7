"""The viewer: one HTML file that holds viser's player and the whole clip."""

import html
import math

import numpy as np

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.viewing.clip import SLOW_MOTION, Clip
from rigidformer_jax.viewing.player import Layout, player_html

FORMAT_VERSION = 1
# The player replays every pose since the start to scrub backwards, so a longer clip is thinned to this many.
_MOST_POSES = 50_000

# With this policy the browser itself refuses every request that would leave the file.
_HEAD = """<meta http-equiv="Content-Security-Policy"
 content="default-src data: blob: 'unsafe-inline' 'unsafe-eval'; form-action 'none'">
<meta name="rigidformer-jax-format-version" content="{version}">
<title>{title}</title>
<style>
#caption {{ position: fixed; z-index: 1; top: 14px; left: 20px; right: 20px; pointer-events: none;
  font: 14px/1.5 system-ui, sans-serif; color: #5b6472; overflow-wrap: anywhere; }}
#caption h1 {{ margin: 0; font-size: 18px; color: #1d2430; }}
#caption p {{ margin: 0; font-weight: 600; color: #b34000; }}
/* The player's notices, such as that of software WebGL, would lie on the caption. Their headings go below. */
.mantine-Notifications-root {{ top: auto !important; bottom: 0 !important; }}
.mantine-Notification-description {{ display: none; }}
</style>"""


def write_page(path: PathLike, clip: Clip, layout: Layout = "beside") -> None:
    """Writes a new file. The truth stands on a floor of its own, or is drawn over the prediction as a ghost."""
    if layout not in ("beside", "over"):
        raise InputError(f"the layout is {layout!r}, but it must be 'beside' or 'over'.")
    every = math.ceil(clip.num_frames * len(clip.shapes) * len(clip.tracks) / _MOST_POSES)
    title = html.escape(clip.title)
    legend, loss = html.escape(_legend(clip, layout, every)), html.escape(_loss(clip))
    caption = f'<header id="caption"><h1>{title}</h1>{legend}<p>{loss}</p></header>'
    with atomic(path) as scratch:
        # The player's own code may contain any tag, so only the first title and the last body's end are touched.
        before, _, after = player_html(clip, layout, every=every).rpartition("</body>")
        before = before.replace("<title>Viser</title>", _HEAD.format(version=FORMAT_VERSION, title=title), 1)
        scratch.write_text(f"{before}{caption}</body>{after}", encoding="utf-8", errors="replace")


def _loss(clip: Clip) -> str:
    """Says why the prediction's floor empties, if it does."""
    counts = clip.gone.sum(axis=1)
    if not counts.any():
        return ""
    first, worst = np.flatnonzero(counts)[0], np.flatnonzero(counts == counts.max())[-1]
    return f"{clip.prediction.label} leaves the picture at frame {first}. At frame {worst}: {clip.whereabouts(worst)}."


def _legend(clip: Clip, layout: Layout, every: int) -> str:
    sentences = [f"{clip.prediction.label} is given {clip.warmup_frames} frames, and then runs free."]
    if clip.truth is not None and layout == "over":
        sentences.append(f"Ghosts: {clip.truth.label}.")
    sentences.append(f"{SLOW_MOTION} times slower than life. Squares of {clip.tile:g} m.")
    if every > 1:
        sentences.append(f"One frame in {every} is shown.")
    return " ".join([*sentences, "Drag to orbit, scroll to zoom."])
