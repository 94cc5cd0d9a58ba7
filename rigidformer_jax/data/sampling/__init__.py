"""Training batches. A sampler draws windows of poses, and a packer gives them the form that a network reads.

Any sampler goes with any packer. A window depends only on the seed, the update and its place in the batch.
"""
