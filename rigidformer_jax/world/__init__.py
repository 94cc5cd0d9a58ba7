"""Scenes as the device computes on them: `World` and `State`, and the static shapes behind them."""
