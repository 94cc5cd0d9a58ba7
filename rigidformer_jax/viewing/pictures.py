"""A clip's frames as captioned pictures with the tracks side by side, and as a video."""

import subprocess
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from rigidformer_jax.errors import InputError, require
from rigidformer_jax.viewing.clip import Clip
from rigidformer_jax.viewing.renderer import BACKGROUND, Renderer

# The whole picture's sides are multiples of 16, the size of a video encoder's blocks.
_PANEL_WIDTH, _PANEL_HEIGHT, _HEADER, _FOOTER = 640, 416, 48, 48
_MARGIN = 24
_INK, _FAINT_INK, _RULE, _ACCENT = (29, 36, 48), (91, 100, 114), (208, 213, 223), (0, 114, 178)
_WARNING = (179, 64, 0)


class Pictures:
    def __init__(self, clip: Clip) -> None:
        self.clip, self._renderer = clip, Renderer(clip, _PANEL_WIDTH, _PANEL_HEIGHT)
        self.size = (len(clip.tracks) * _PANEL_WIDTH, _HEADER + _PANEL_HEIGHT + _FOOTER)
        fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
        self._bold = ImageFont.truetype(fonts / "DejaVuSans-Bold.ttf", 22)
        self._plain = ImageFont.truetype(fonts / "DejaVuSans.ttf", 17)

    def draw(self, frame: int) -> Image.Image:
        clip, picture = self.clip, Image.new("RGB", self.size, BACKGROUND)
        pen = ImageDraw.Draw(picture)
        for index, track in enumerate(clip.tracks):
            left = index * _PANEL_WIDTH
            picture.paste(self._renderer.draw(track, frame), (left, _HEADER))
            pen.text((left + _MARGIN, 36), track.label, _INK, self._bold, anchor="ls")
            if track is clip.prediction:
                pen.text((left + _MARGIN, 62), clip.out_of_view(frame), _WARNING, self._plain, anchor="ls")
                pen.text(
                    (left + _MARGIN, _HEADER + _PANEL_HEIGHT - 8), clip.cloud_legend, _INK, self._plain, anchor="ls"
                )
            if index:
                pen.line([(left, 16), (left, _HEADER + _PANEL_HEIGHT)], _RULE, width=2)
        is_given = frame < clip.warmup_frames
        state = f"frame {frame * clip.frame_step}, {'given' if is_given else 'running free'}"
        pen.text((self.size[0] - _MARGIN, 36), state, _FAINT_INK if is_given else _ACCENT, self._plain, anchor="rs")
        self._draw_timeline(pen, frame)
        return picture

    def _draw_timeline(self, pen: ImageDraw.ImageDraw, frame: int) -> None:
        clip, middle = self.clip, self.size[1] - _FOOTER // 2
        start, end = _MARGIN + 76, self.size[0] - _MARGIN - 100
        pen.text((_MARGIN, middle), f"{frame * clip.seconds_per_frame:.2f} s", _FAINT_INK, self._plain, anchor="lm")
        speed = "real time" if clip.slow_motion == 1 else f"1/{clip.slow_motion} speed"
        pen.text((self.size[0] - _MARGIN, middle), speed, _FAINT_INK, self._plain, anchor="rm")
        last = clip.num_frames - 1
        for until, colour in ((last, _RULE), (frame, _ACCENT), (min(frame, clip.warmup_frames - 1), _FAINT_INK)):
            pen.line([(start, middle), (start + (end - start) * until / last, middle)], colour, width=4)


def check_still_frame(frame: int | None, num_frames: int, frame_step: int = 1) -> None:
    frames = range(0, num_frames * frame_step, frame_step)
    if frame is not None and frame not in frames:
        steps = f", in steps of {frame_step}" if frame_step > 1 else ""
        raise InputError(
            f"there is no frame {frame} to show. The rollout has frames 0 to {frames.stop - frame_step}{steps}."
        )


def find_ffmpeg() -> str:
    return require("imageio_ffmpeg", extra="video").get_ffmpeg_exe()


def write_pictures(clip: Clip, still: Path | None, video: Path | None, still_frame: int | None = None) -> None:
    """Writes those that have a path. `still_frame` is the number that a frame is shown with, by default the last."""
    pictures = Pictures(clip)
    if still:
        pictures.draw(clip.num_frames - 1 if still_frame is None else still_frame // clip.frame_step).save(still)
    if video:
        write_video(video, pictures)


def write_video(path: Path, pictures: Pictures) -> None:
    """H.264, in the pixel format that browsers and phones play."""
    # Not imageio's writer, which forks a process that has JAX's threads, and ignores the encoder's exit status.
    width, height = pictures.size
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {pictures.clip.frames_per_second} -i -"
    target = "-c:v libx264 -crf 12 -pix_fmt yuv420p -movflags +faststart"
    command = [find_ffmpeg(), "-loglevel", "error", "-n", *source.split(), *target.split(), str(path.absolute())]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as encoder:
        assert encoder.stdin is not None
        for frame in range(pictures.clip.num_frames):
            encoder.stdin.write(pictures.draw(frame).tobytes())
    if encoder.returncode:
        raise OSError(f"ffmpeg could not write {path.name}.")
