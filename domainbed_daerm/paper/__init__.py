"""The method of Dubey et al., "Adaptive Methods for Real-World Domain Generalization" (CVPR 2021), and its baselines.

Read `daerm.py` beside the paper. Nothing here knows of our changes to the method, which are in `variants/`.
"""
