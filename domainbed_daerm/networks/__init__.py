"""Which network an input gets, the backbones, and how they are run."""
