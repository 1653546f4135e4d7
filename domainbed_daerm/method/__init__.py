"""The algorithms, in plain PyTorch. Imports nothing else of this project."""
