"""The built-in dataset, and the builders of the benchmarks in the paper."""
