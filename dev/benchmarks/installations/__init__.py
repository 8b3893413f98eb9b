"""The simulated scheduler installations that the benchmarks read."""
