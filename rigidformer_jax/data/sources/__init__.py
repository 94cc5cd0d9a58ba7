"""Where the benchmark comes from: a download, or a simulation."""
