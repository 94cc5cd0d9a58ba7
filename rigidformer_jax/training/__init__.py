"""Training: the loss and the update, the devices that share it, and the run that repeats it."""
