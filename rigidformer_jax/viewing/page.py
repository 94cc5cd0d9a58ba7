"""The viewer: one HTML file with the whole clip and viser's player, which orbits, plays and scrubs in a browser."""

import contextlib
import html
import io
import math
from typing import Literal

import numpy as np
import viser

from rigidformer_jax.errors import InputError
from rigidformer_jax.files import PathLike, atomic
from rigidformer_jax.viewing.clip import Clip, Track, colour_of

TruthLayout = Literal["beside", "over"]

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
#frame {{ float: right; margin-left: 1em; font-size: 18px; color: #1d2430; font-variant-numeric: tabular-nums; }}
#caption p {{ margin: 0; font-weight: 600; color: #b34000; }}
/* The player's notices, such as that of software WebGL, would lie on the caption. Their headings go below. */
.mantine-Notifications-root {{ top: auto !important; bottom: 0 !important; }}
.mantine-Notification-description {{ display: none; }}
</style>"""
# The player tells its time only through its slider.
_FRAME_COUNTER = """<script>
new MutationObserver(() => {{
  const time = document.querySelector("[role=slider]")?.getAttribute("aria-valuenow") ?? 0;
  const frame = Math.min(Math.floor(time * {rate} + 1e-9) * {step}, {last});
  document.getElementById("frame").textContent = `frame ${{frame}} of {last}`;
}}).observe(document.body, {{ subtree: true, attributeFilter: ["aria-valuenow"] }});
</script>"""
_FIELD_OF_VIEW, _ELEVATION, _ASPECT = math.radians(30), math.radians(35), 1.7
# The player's shadows end 20 units from the camera, so every scene is scaled to be seen from this distance.
_DISTANCE = 8.0
_FLOOR_SPACING = 1.05
_DENSEST = 128  # The points of a partial view are drawn no smaller than those of a body with this many.


def write_page(path: PathLike, clip: Clip, layout: TruthLayout = "beside") -> None:
    """Writes a new file. The truth stands on a floor of its own, or is drawn over the prediction as a ghost."""
    if layout not in ("beside", "over"):
        raise InputError(f"the layout is {layout!r}, but it must be 'beside' or 'over'.")
    every = math.ceil(clip.num_frames * len(clip.shapes) * len(clip.tracks) / _MOST_POSES)
    title = html.escape(clip.title)
    legend, warning = html.escape(_legend(clip, layout, every)), html.escape(_warning(clip))
    last = (clip.num_frames - 1) * clip.frame_step
    counter = f'<span id="frame">frame 0 of {last}</span>'
    caption = f'<header id="caption">{counter}<h1>{title}</h1>{legend}<p>{warning}</p></header>'
    caption += _FRAME_COUNTER.format(rate=clip.frames_per_second / every, step=every * clip.frame_step, last=last)
    with atomic(path) as scratch:
        # The player's own code may contain any tag, so only the first title and the last body's end are touched.
        before, _, after = _player_html(clip, layout, every=every).rpartition("</body>")
        before = before.replace("<title>Viser</title>", _HEAD.format(version=FORMAT_VERSION, title=title), 1)
        scratch.write_text(f"{before}{caption}</body>{after}", encoding="utf-8", errors="replace")


def _warning(clip: Clip) -> str:
    """Says why the prediction's floor empties, if it does."""
    counts = clip.is_hidden.sum(axis=1)
    if not counts.any():
        return ""
    first, worst = np.flatnonzero(counts)[0], np.flatnonzero(counts == counts.max())[-1]
    return (
        f"{clip.prediction.label} leaves the picture at frame {first * clip.frame_step}. "
        f"At frame {worst * clip.frame_step}: {clip.out_of_view(worst)}."
    )


def _legend(clip: Clip, layout: TruthLayout, every: int) -> str:
    given = f"{clip.warmup_frames} frames" if clip.warmup_frames > 1 else "the first pose and velocity"
    sentences = [f"{clip.prediction.label} is given {given}, and then runs free."]
    if clip.truth is not None and layout == "over":
        sentences.append(f"Ghosts: {clip.truth.label}.")
    if clip.clouds:
        sentences.append(f"{clip.cloud_legend} Bodies that the camera missed are left out.")
    speed = "In real time" if clip.slow_motion == 1 else f"{clip.slow_motion} times slower than life"
    sentences.append(f"{speed}. Squares of {clip.tile:g} m.")
    if every > 1:
        sentences.append(f"One frame in {every} is shown.")
    return " ".join([*sentences, "Drag to orbit, scroll to zoom."])


def _player_html(clip: Clip, layout: TruthLayout, *, every: int) -> str:
    """A whole page that plays one frame in `every`."""
    # viser records only through a running server, which announces its start and its end.
    with contextlib.redirect_stdout(io.StringIO()):
        server = viser.ViserServer(host="127.0.0.1", port=0, verbose=False)
        try:
            scene = _ViserScene(server, clip, layout)
            recording = server.get_scene_serializer()
            for frame in sorted({*range(0, clip.num_frames, every), clip.num_frames - 1}):
                scene.show(frame)
                recording.insert_sleep(every / clip.frames_per_second)
            return recording.as_html()
        finally:
            server.stop()


class _ViserScene:
    def __init__(self, server: viser.ViserServer, clip: Clip, layout: TruthLayout) -> None:
        self._scene, self._clip = server.scene, clip
        # An even number of squares, since the grid has a line through its middle.
        width, depth = 2 * clip.tile * np.ceil(np.ptp(clip.bounds, axis=0)[:2] / (2 * clip.tile))
        ghost = clip.truth if layout == "over" else None
        named = {"/truth": clip.truth, "/prediction": clip.prediction, "/engine": clip.engine}
        floors = {name: track for name, track in named.items() if track is not None and track is not ghost}
        offsets = _FLOOR_SPACING * width * (np.arange(len(floors)) - (len(floors) - 1) / 2)
        self._scale = _aim(server.initial_camera, width + np.ptp(offsets), depth, clip.bounds[1, 2])
        self._light()
        self._bodies: list[tuple[Track, list[viser.SceneNodeHandle]]] = []
        for (name, track), offset in zip(floors.items(), self._scale * offsets, strict=True):
            if ghost is not None:
                self._add_track("/truth" if track is clip.prediction else "/truth again", ghost, offset, is_ghost=True)
            self._add_track(name, track, offset, is_ghost=False)
            self._add_floor(name, track.label, self._scale * width, self._scale * depth)
        self.show(0)

    def show(self, frame: int) -> None:
        middle = self._clip.bounds.mean(axis=0) * [1, 1, 0]
        for track, handles in self._bodies:
            for body, handle in enumerate(handles):
                handle.visible = frame < len(track.positions)
                if handle.visible:
                    handle.position = self._scale * (track.positions[frame, body] - middle)
                    handle.wxyz = track.quaternions[frame, body]

    def _light(self) -> None:
        # Without a GPU, the default environment map keeps the picture faded out for many seconds.
        self._scene.configure_environment_map(None)
        self._scene.configure_default_lights(False)
        self._scene.add_light_ambient("/lights/sky", intensity=1.1)
        self._scene.add_light_directional("/lights/sun", intensity=2.4, cast_shadow=True, position=(-4, -3, 9))

    def _add_track(self, name: str, track: Track, offset: float, *, is_ghost: bool) -> None:
        self._scene.add_frame(name, show_axes=False, position=(offset, 0, 0))
        bodies = range(len(self._clip.shapes))
        self._bodies.append((track, [self._add_body(f"{name}/body {body}", track, body, is_ghost) for body in bodies]))

    def _add_floor(self, parent: str, label: str, width: float, depth: float) -> None:
        self._scene.add_grid(
            f"{parent}/floor",
            width,
            depth,
            cell_size=self._scale * self._clip.tile,
            cell_color=(170, 178, 192),
            section_thickness=0,
            plane_color=(232, 236, 243),
            plane_opacity=1.0,
            shadow_opacity=0.25,
        )
        front = (0, -0.54 * depth, 0)
        self._scene.add_label(f"{parent}/label", label, position=front, anchor="top-center", font_screen_scale=1.6)

    def _add_body(self, name: str, track: Track, body: int, is_ghost: bool) -> viser.SceneNodeHandle:
        shape, colours = self._clip.shape_in(track, body)
        vertices = (self._scale * shape.vertices).astype(np.float32)
        if len(shape.faces):
            return self._scene.add_mesh_simple(
                name,
                vertices,
                shape.faces,
                color=colour_of(body),
                opacity=0.3 if is_ghost else None,
                flat_shading=True,
                side="double",
                cast_shadow=not is_ghost,
                receive_shadow=False,
            )
        shade = (colours + (255 - colours) * 0.65 * is_ghost).astype(np.uint8)
        count = np.clip(len(vertices), 64, _DENSEST if self._clip.clouds else None)
        size = 0.6 * self._scale * self._clip.radii[body] / math.sqrt(count)
        return self._scene.add_point_cloud(name, vertices, shade, point_size=size, point_shape="circle")


def _aim(camera: viser.InitialCameraConfig, width: float, depth: float, height: float) -> float:
    """Points the camera at a box that stands on the origin. Returns the scale at which it fills a usual window."""
    target = np.array([0, 0, 0.2 * height])
    back = np.array([0, -math.cos(_ELEVATION), math.sin(_ELEVATION)])
    corners = np.array([(width / 2, y, z) for y in (-depth / 2, depth / 2) for z in (0, height)]) - target
    aside = np.maximum(corners[:, 0] / _ASPECT, np.abs(corners @ np.cross(back, [1, 0, 0])))
    scale = _DISTANCE / float((corners @ back + aside / math.tan(_FIELD_OF_VIEW / 2)).max())
    camera.look_at, camera.position, camera.fov = scale * target, scale * target + _DISTANCE * back, _FIELD_OF_VIEW
    return scale
