"""The built-in training loop, for one process or torchrun."""
