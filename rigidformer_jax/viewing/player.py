"""Records a clip for viser's player, which orbits, plays and scrubs in a browser."""

import contextlib
import io
import math
from typing import Literal

import numpy as np
import viser

from rigidformer_jax.viewing.clip import Clip, Track, colour_of

Layout = Literal["beside", "over"]

_FIELD_OF_VIEW, _ELEVATION, _ASPECT = math.radians(30), math.radians(35), 1.7
# The player's shadows end 20 units from the camera, so every scene is scaled to be seen from this distance.
_DISTANCE = 8.0
_FLOOR_SPACING = 1.05


def player_html(clip: Clip, layout: Layout, *, every: int) -> str:
    """A whole page that plays one frame in `every`."""
    # viser records only through a running server, which announces its start and its end.
    with contextlib.redirect_stdout(io.StringIO()):
        server = viser.ViserServer(host="127.0.0.1", port=0, verbose=False)
        try:
            stage = _Stage(server, clip, layout)
            recording = server.get_scene_serializer()
            for frame in sorted({*range(0, clip.num_frames, every), clip.num_frames - 1}):
                stage.show(frame)
                recording.insert_sleep(every / clip.frames_per_second)
            return recording.as_html()
        finally:
            server.stop()


class _Stage:
    def __init__(self, server: viser.ViserServer, clip: Clip, layout: Layout) -> None:
        self._scene, self._clip = server.scene, clip
        # An even number of squares, since the grid has a line through its middle.
        width, depth = 2 * clip.tile * np.ceil(np.ptp(clip.bounds, axis=0)[:2] / (2 * clip.tile))
        spacing = _FLOOR_SPACING * width if layout == "beside" and clip.truth is not None else 0.0
        self._scale = _aim(server.initial_camera, width + spacing, depth, clip.bounds[1, 2])
        self._light()
        self._bodies: list[tuple[Track, list[viser.SceneNodeHandle]]] = []
        for side, track in zip((-0.5, 0.5), clip.tracks, strict=False):
            name = "/truth" if track is clip.truth else "/prediction"
            self._scene.add_frame(name, show_axes=False, position=(self._scale * side * spacing, 0, 0))
            is_ghost = layout == "over" and track is clip.truth
            if not is_ghost:
                self._add_floor(name, track.label, self._scale * width, self._scale * depth)
            handles = [self._add_body(f"{name}/body {body}", body, is_ghost) for body in range(len(clip.shapes))]
            self._bodies.append((track, handles))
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

    def _add_body(self, name: str, body: int, is_ghost: bool) -> viser.SceneNodeHandle:
        shape, colour = self._clip.shapes[body], colour_of(body)
        vertices = (self._scale * shape.vertices).astype(np.float32)
        if len(shape.faces):
            return self._scene.add_mesh_simple(
                name,
                vertices,
                shape.faces,
                color=colour,
                opacity=0.3 if is_ghost else None,
                flat_shading=True,
                side="double",
                cast_shadow=not is_ghost,
                receive_shadow=False,
            )
        shade = (np.array(colour) + (255 - np.array(colour)) * 0.65 * is_ghost).astype(np.uint8)
        size = 0.6 * self._scale * self._clip.radii[body] / math.sqrt(max(len(vertices), 64))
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
