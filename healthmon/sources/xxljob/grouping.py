"""The assignment of log rows to runs, which no column records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from healthmon.sources.polling import HistoryLoad
from healthmon.sources.xxljob.log_rows import TriggerType, XxlJobLogEntry
from healthmon.sources.xxljob.run_builder import NEXT_ROW_TIMEOUT_SECONDS, EntryMatchKey, LogEntryGroup, build_match_key
from healthmon.utils.units import DAY

DISPATCH_TIMEOUT_SECONDS = 30.0  # the admin of a row that stays NOT_YET_WRITTEN for longer is assumed dead

_MAX_CLOCK_SKEW_SECONDS = 5.0  # between admins


def assign_entries(
    rows: Iterable[XxlJobLogEntry], groups: Sequence[LogEntryGroup], history: HistoryLoad | None, now: float
) -> tuple[dict[int, LogEntryGroup], list[XxlJobLogEntry]]:
    """Assign each of `rows` to the one of `groups` that expects it, or to a new group.

    Return the changed and new groups by the id of their first row, and the rows that stay unassigned. A row stays
    unassigned while its trigger type is unwritten, or its group may be in `history` that is not loaded yet.
    """
    assigned_ids = {entry.id for group in groups for entry in group.entries}
    entries = {entry.id: entry for entry in rows if entry.id not in assigned_ids}
    expected_rows = _ExpectedRowIndex(groups if any(not entry.is_first_of_run for entry in entries.values()) else ())
    min_loaded_id = history.position[1] if history else 0
    changed_groups, unassigned_entries = {}, []
    for row_id in sorted(entries):
        entry = entries[row_id]
        is_unwritten = (
            entry.trigger_type is TriggerType.NOT_YET_WRITTEN
            and abs(now - entry.trigger_time) < DISPATCH_TIMEOUT_SECONDS
        )
        is_in_unloaded_history = row_id < min_loaded_id and (entry.shard_count > 1 or not entry.is_first_of_run)
        if is_unwritten or is_in_unloaded_history:
            unassigned_entries.append(entry)
            continue
        if entry.is_first_of_run:
            group = LogEntryGroup([entry])
        elif matching_group := expected_rows.pop_matching_group(entry):
            group = matching_group
            group.entries.append(entry)
        elif history and entry.trigger_time < history.loaded_since + DAY:
            unassigned_entries.append(entry)
            continue
        else:
            group = LogEntryGroup([entry])  # the preceding rows were deleted
        changed_groups[group.entries[0].id] = group
        if entry.shard_count > 1 or entry.retries_left > 0:
            expected_rows.add_group(group)
    return changed_groups, unassigned_entries


class _ExpectedRowIndex:
    """An index of groups by the match keys of the rows that they expect."""

    def __init__(self, groups: Iterable[LogEntryGroup]) -> None:
        self._groups_by_match_key: defaultdict[EntryMatchKey, dict[int, tuple[float, LogEntryGroup]]] = defaultdict(
            dict
        )
        for group in groups:
            self.add_group(group)

    def add_group(self, group: LogEntryGroup) -> None:
        for match_key, since in group.list_expected_rows():
            self._groups_by_match_key[match_key][group.first_entry.id] = since, group

    def pop_matching_group(self, entry: XxlJobLogEntry) -> LogEntryGroup | None:
        """Remove and return the group that expects `entry`, or None.

        Groups within `NEXT_ROW_TIMEOUT_SECONDS` take precedence. Then the longest-waiting group is chosen, because
        XXL-JOB inserts rows in order.
        """
        candidates = self._groups_by_match_key[build_match_key(entry)]
        is_retry = entry.trigger_type is TriggerType.RETRY
        max_delay = DAY if is_retry else NEXT_ROW_TIMEOUT_SECONDS
        sort_keys = [
            # From 3.3.2 the shards of a run have the same trigger time.
            (entry.trigger_time - since > NEXT_ROW_TIMEOUT_SECONDS, is_retry or since != entry.trigger_time, since, key)
            for key, (since, group) in candidates.items()
            if key < entry.id and -_MAX_CLOCK_SKEW_SECONDS <= entry.trigger_time - since <= max_delay
        ]
        return candidates.pop(min(sort_keys)[-1])[1] if sort_keys else None
