"""The papers: Algorithm 1 is in pretraining.py, and Algorithm 2 in algorithms/daerm.py."""
