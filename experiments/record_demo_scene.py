"""Records the scene that `demo` shows where no engine is installed: python experiments/record_demo_scene.py"""

import numpy as np

from rigidformer_jax.data.importing.readers import FORMAT_VERSION
from rigidformer_jax.demo.scenes import RECORDED, thrown_scene
from rigidformer_jax.engines.bullet import simulate
from rigidformer_jax.engines.recording import PROPERTIES
from rigidformer_jax.files import atomic

FRAMES = 501  # enough for the demo's 51 frames at stride 10


def main() -> None:
    scene = thrown_scene(0)
    recording = simulate(scene.recording, scene.meshes, FRAMES)
    arrays = {key: getattr(recording, key) for key in ("positions", "quaternions", "shape", "frame_rate", *PROPERTIES)}
    with atomic(RECORDED, replace=True) as scratch:
        np.savez_compressed(scratch, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)


if __name__ == "__main__":
    main()
