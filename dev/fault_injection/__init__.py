"""The fault campaign, which injects faults around real `healthmon serve` processes and checks that nothing is lost.

See docs/reliability.md.
"""
