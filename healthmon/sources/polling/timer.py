"""The test of whether a periodic read is due."""


def has_elapsed(interval_seconds: float, start_time: float, now: float) -> bool:
    """Return whether `interval_seconds` have passed since `start_time`, or the clock has stepped back before it."""
    return not 0 <= now - start_time < interval_seconds
