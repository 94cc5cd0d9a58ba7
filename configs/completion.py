"""The recipe of the bundled `completion` weights: `movi_a_fast.py`, with these changes."""

from ml_collections import ConfigDict

from rigidformer_jax import presets


def get_config() -> ConfigDict:
    config = presets.movi_a_fast()
    config.name = "completion"
    del config.model, config.windows
    config.model = model = ConfigDict()
    model.kind = "completion"
    model.input_points = 256  # of a body's seen points, farthest first
    model.output_points = 512
    model.latent_width = 384  # The author's widths are 512, 512 and 1024.
    model.first_width = 384  # of the decoder's two hidden layers
    model.second_width = 448
    config.parametrisation = "standard"

    config.data.update(name="movi_b,varied", limit=360, views_per_scene=48)
    config.windows = windows = ConfigDict()
    windows.sampler = "surfaces"  # A sample is one body in one view, from any side and 8 to 16 m.
    windows.dataset_weights = (0.8, 0.2)
    windows.flawed_share = 0.5  # of the views: noisy, and some also coarse, eroded at the outlines or partly hidden
    windows.noise = 2.8e-4  # the largest deviation of a range of 1 m. It grows with the range's square.
    windows.scale_spread = 0.15  # by which a sample may be smaller or larger than recorded
    windows.surface_points = 1024  # on the true surface, for the loss
    config.loss = "chamfer"

    config.training.update(epochs=5, updates_per_epoch=5000, precision="high", capacities=1)
    config.run.update(log_every=500, checkpoint_every=25000)
    return config
