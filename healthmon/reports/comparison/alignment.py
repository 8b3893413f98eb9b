"""Alignment of two sequences of timestamps."""

from collections.abc import Iterator, Sequence


def align_timestamps(
    old: Sequence[float], new: Sequence[float], max_distance: float
) -> Iterator[tuple[int | None, int | None]]:
    """Yield index pairs that match each timestamp with the nearest unmatched one closer than `max_distance`.

    `old` and `new` must be ascending. Every index appears once, paired with None if it has no match.
    """
    i = j = 0
    while i < len(old) and j < len(new):
        offset = new[j] - old[i]
        if offset >= max_distance or (i + 1 < len(old) and abs(new[j] - old[i + 1]) < abs(offset)):
            yield i, None
            i += 1
        elif -offset >= max_distance or (j + 1 < len(new) and abs(new[j + 1] - old[i]) < abs(offset)):
            yield None, j
            j += 1
        else:
            yield i, j
            i, j = i + 1, j + 1
    yield from ((index, None) for index in range(i, len(old)))
    yield from ((None, index) for index in range(j, len(new)))
