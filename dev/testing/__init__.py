"""Servers, receivers and data builders that the tests, the benchmarks and the fault campaign share."""
