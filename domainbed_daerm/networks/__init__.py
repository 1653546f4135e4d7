"""Which network an input gets, the backbones and heads, and how they are run."""
