"""The base class of immutable records."""

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable record, untracked by the garbage collector: records have no cycles, and millions would slow it."""
