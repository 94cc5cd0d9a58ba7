"""The paper's network on MOVi-A, trained in minutes. Copy this file to make your own."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.name = "movi_a_fast"  # The default run folder is runs/NAME.
    config.seed = 0  # of the starting weights and the samples
    config.init_from = ""  # weights to fine-tune: a file, a run folder or a name

    config.model = model = ConfigDict()
    model.kind = "released"  # the paper's network, here a third as wide as the author's
    model.token_width = 256
    model.heads = 4
    model.rope_frequencies = 10  # for each axis; at most a sixth of a head's width
    model.point_width = 256
    model.anchor_width = 128
    model.feedforward_width = 640
    model.depth = 4  # the decoder's layers
    config.parametrisation = "scaled"  # Inputs and outputs start at about 1, and the network in free fall.

    config.data = data = ConfigDict()
    data.name = "movi_a"  # or several, with commas between them
    data.dir = ""  # by default a folder in the user's cache
    data.source = "hub"  # or "procedural": how to get a dataset that is not there yet
    data.limit = 0  # the most scenes of each split; 0 for all
    data.view = "full"  # or "seen" or "completed": the bodies are what one depth camera sees, or that completed
    data.views_per_scene = 4  # for those two. They are cast before the first update.
    data.completion = "completion"  # the weights that complete: a file, a run folder or a name

    config.windows = windows = ConfigDict()
    windows.sampler = "impacts"
    windows.frames = 3  # two to start from, and one to predict
    windows.strides = (1, 5, 10)  # The longer ones also teach stride 1 that a hit is near.
    windows.stride_weights = (0.6, 0.2, 0.2)
    windows.dataset_weights = (1.0,)  # how often each dataset is drawn
    # How often a window is near a collision of two bodies, near one in the first 0.54 s, near any impact, or anywhere.
    windows.moment_weights = (0.25, 0.5, 0.1, 0.15)
    windows.late_share = 0.3  # of the collisions: the bodies have responded late, and are to make up for it
    windows.rolled_share = 0.8  # of the collisions: the pair is rotated about its line of approach
    windows.disturbed_share = 0.0  # of the windows: bodies at rest are pressed into their support, and are to rise

    config.loss = "distance_and_square"

    config.training = training = ConfigDict()
    training.batch_size = 256  # windows, over all devices and hosts
    training.epochs = 1
    training.updates_per_epoch = 5000
    training.teacher_forcing = True  # With False and more frames, each step starts from the network's own last one.
    training.freeze_statistics = False  # With True, BatchNorm keeps the statistics that it has: for fine-tuning.
    training.precision = "bfloat16"
    training.dropout = 0.0
    training.ema_decay = 0.999  # of the moving average of the weights, once it has ramped up
    training.capacities = 2  # how many batch shapes may be compiled, 1 to 3; the last holds any batch

    config.optimizer = optimizer = ConfigDict()
    optimizer.factory = "muon"
    optimizer.learning_rate = 2e-3
    optimizer.warmup_updates = 200
    optimizer.hold_share = 0.2  # of the run, after which the learning rate falls along a line
    optimizer.final_share = 0.005  # of the learning rate, at the run's end
    optimizer.weight_decay = 0.1
    optimizer.clip_norm = 1.0

    config.run = run = ConfigDict()  # These may change when a run continues.
    run.log_every = 100  # updates
    run.checkpoint_every = 2500  # updates
    run.keep_checkpoints = 3
    run.validate_every_epochs = 1  # 0 for never
    run.patience = 0  # validations without a better score, after which the run ends; 0 for no such end

    config.extra = ConfigDict()  # for keys of your own, which a custom loss or optimizer reads
    return config
