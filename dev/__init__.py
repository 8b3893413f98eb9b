"""Development tools that are not installed: benchmarks, fault injection, generators and test infrastructure."""
