"""Benchmarks of healthmon's speed and resource use, compared with other exporters. See docs/performance.md."""
