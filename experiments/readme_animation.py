"""Makes the README's animation from what `demo` wrote. It needs the video extra.

rigidformer-jax demo --weights small --engine pybullet --out outputs/readme
python experiments/readme_animation.py outputs/readme
"""

import argparse
import subprocess
from pathlib import Path

import imageio_ffmpeg

from rigidformer_jax.files import atomic

MOST_BYTES = 1_500_000
# One palette for all frames and no dithering, so that a frame stores only what moved. The last frame is held.
_FILTERS = (
    "scale=960:-1:flags=area+accurate_rnd+full_chroma_int,split[a][b];[a]palettegen[palette];"
    "[b][palette]paletteuse=dither=none"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("demo", type=Path, help="folder with rollout.mp4")
    parser.add_argument("--out", type=Path, default=Path("docs/demo.gif"), help="replaced if it exists")
    args = parser.parse_args()
    with atomic(args.out, replace=True) as scratch:
        source = ["-loglevel", "error", "-i", str((args.demo / "rollout.mp4").absolute())]
        target = ["-filter_complex", _FILTERS, "-final_delay", "100", "-f", "gif", str(scratch)]
        subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *source, *target], check=True)
        if (size := scratch.stat().st_size) > MOST_BYTES:
            raise SystemExit(f"the animation has {size:,} bytes, past the limit of {MOST_BYTES:,}. Use fewer frames.")
    print(f"wrote {args.out}: {size:,} bytes")


if __name__ == "__main__":
    main()
