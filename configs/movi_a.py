"""The released network and the author's recipe, on MOVi-A. Copy this file to make your own."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.name = "movi_a"  # The default run folder is runs/NAME.
    config.seed = 0  # of the starting weights, the samples and dropout
    config.init_from = ""  # weights to fine-tune: a file, a run folder or a name

    config.model = model = ConfigDict()
    model.kind = "released"  # the paper's network, at any width; or "compact"
    model.token_width = 768
    model.heads = 6
    model.rope_frequencies = 16  # for each axis; at most a sixth of a head's width
    model.point_width = 1024
    model.anchor_width = 256
    model.feedforward_width = 1920
    model.depth = 4  # the decoder's layers
    config.parametrisation = "standard"  # or "scaled"

    config.data = data = ConfigDict()
    data.name = "movi_a"  # or several, with commas between them
    data.dir = ""  # by default a folder in the user's cache
    data.source = "hub"  # or "procedural": how to get a dataset that is not there yet
    data.limit = 0  # the most scenes of each split; 0 for all
    data.view = "full"  # or "seen" or "completed": the bodies are what one depth camera sees, or that completed
    data.views_per_scene = 4  # for those two. They are cast before the first update.
    data.completion = "completion"  # the weights that complete: a file, a run folder or a name

    config.windows = windows = ConfigDict()
    windows.sampler = "uniform"  # or "impacts"
    windows.frames = 8  # two to start from, and six to predict
    windows.strides = (1, 5, 10)
    windows.stride_weights = (0.34, 0.33, 0.33)
    windows.skip_first_frames = 2  # the first frame that a window may use
    windows.rotation_probability = 0.5  # about z, by a multiple of 5 degrees
    windows.permutation_probability = 0.5  # of the bodies

    config.loss = "huber"  # or "distance", or "distance_and_square"

    config.training = training = ConfigDict()
    training.batch_size = 128  # windows, over all devices and hosts
    training.epochs = 300
    training.updates_per_epoch = 0  # With 0, an epoch shows each scene once for each window that it has.
    training.teacher_forcing = True  # Each step starts from the true frames, and not from the network's own.
    training.freeze_statistics = False  # With True, BatchNorm keeps the statistics that it has: for fine-tuning.
    training.precision = "bfloat16"
    training.dropout = 0.1
    training.ema_decay = 0.9999  # of the moving average of the weights, once it has ramped up
    training.capacities = 3  # how many batch shapes may be compiled, 1 to 3; the last holds any batch

    config.optimizer = optimizer = ConfigDict()
    optimizer.factory = "adamw"  # or "muon"
    optimizer.learning_rate = 1e-4
    optimizer.fusion_multiplier = 10.0  # on the learning rate of the head's widest layer
    optimizer.final_learning_rate = 1e-6  # after a half cosine
    optimizer.warmup_epochs = 10
    optimizer.weight_decay = 0.01
    optimizer.clip_norm = 1.0

    config.run = run = ConfigDict()  # These may change when a run continues.
    run.log_every = 50  # updates
    run.checkpoint_every = 5000  # updates
    run.keep_checkpoints = 3
    run.validate_every_epochs = 1  # 0 for never
    run.patience = 0  # validations without a better score, after which the run ends; 0 for no such end

    config.extra = ConfigDict()  # for keys of your own, which a custom loss or optimizer reads
    return config
