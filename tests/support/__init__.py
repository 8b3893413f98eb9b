"""Helpers that only the tests use. Those shared with the benchmarks are in `dev.testing`."""
