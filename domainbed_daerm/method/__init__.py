"""The method of Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (CVPR 2021).

With the paper open, read these three files in order:

1. `pretraining.py` is Algorithm 1, which learns the domain embedding Φ.
2. `encoder.py` builds Φ, and computes a domain's prototype μ with it (equation 4).
3. `algorithms/daerm.py` is Algorithm 2, which trains a classifier on inputs and prototypes (equation 5).

`ablations.py` has the other rows of the paper's Table 3. Everything in `additions/` is ours, and not the paper's.
"""
