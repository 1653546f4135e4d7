"""What every algorithm is made of, and how a driver talks to it. `paper/` and `variants/` build on this."""
