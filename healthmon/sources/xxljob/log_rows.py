"""The record of an `xxl_job_log` row, which is one dispatch to one executor.

Its messages are classified in SQL and are never fetched in full.
"""

import re
import sys
from enum import Enum, StrEnum, auto
from functools import lru_cache, reduce
from typing import Any

import msgspec
import sqlalchemy as sa

from healthmon.sources.naive_times import WallClock
from healthmon.utils.units import HOUR, MINUTE

SUCCESS_CODE = 200


class TriggerType(Enum):
    SCHEDULE = auto()
    MANUAL = auto()
    OTHER_JOB = auto()
    RETRY = auto()
    NOT_YET_WRITTEN = auto()  # the row is inserted first, and its message is written after the executor call
    UNKNOWN = auto()


class DispatchOutcome(StrEnum):
    OPEN = "o"
    SUCCEEDED = "s"
    FAILED = "f"
    TIMED_OUT = "u"  # the dispatch timed out, but the job may still run and report a result
    KILLED = "k"
    DISCARDED = "d"


_TRIGGER_TYPE_BY_LABEL = {
    label: reason
    for reason, labels in {
        TriggerType.SCHEDULE: (
            *("Cron触发", "Cron觸發", "Cron trigger"),
            *("调度过期补偿", "調度過期補償", "Misfire compensation trigger"),
        ),
        TriggerType.MANUAL: ("手动触发", "手動觸發", "Manual trigger"),
        TriggerType.RETRY: ("失败重试触发", "失敗重試觸發", "Fail retry trigger"),
        TriggerType.OTHER_JOB: ("父任务触发", "父任務觸發", "Parent job trigger", "API触发", "API觸發", "Api trigger"),
    }.items()
    for label in labels
}
_OUTCOME_BY_VALUE = {outcome.value: outcome for outcome in DispatchOutcome}
_MAX_TIMESTAMP = 2**33
_MESSAGE_PREFIX_LENGTH = 50  # characters; excludes the job's parameters, which come much later
_MANUAL_KILL_MESSAGES = (
    "人为操作，主动终止",
    "人為操作，主動終止",
    "Manual operation, kill job",
    "scheduling center kill job",
)
_BLOCK_STRATEGY_MESSAGE = "block strategy effect"


class XxlJobLogEntry(msgspec.Struct, gc=False):
    id: int
    job: str
    trigger_type: TriggerType
    shard_index: int
    shard_count: int
    retries_left: int
    trigger_time: float
    end_time: float  # equal to `trigger_time` until the row has a result
    outcome: DispatchOutcome
    is_dispatch_failed: bool  # regardless of any later result

    @property
    def is_first_of_run(self) -> bool:
        return self.shard_index == 0 and self.trigger_type is not TriggerType.RETRY

    @property
    def is_unwritten(self) -> bool:
        return self.trigger_type is TriggerType.NOT_YET_WRITTEN

    @property
    def failure_time(self) -> float | None:
        """The time at which XXL-JOB first recorded a failure, which makes a retry due; None if there is none."""
        if self.is_dispatch_failed:
            return self.trigger_time
        return None if self.outcome in (DispatchOutcome.OPEN, DispatchOutcome.SUCCEEDED) else self.end_time


def build_line_expression(log: sa.TableClause) -> sa.ColumnElement[str]:
    """Return a SQL expression that joins the fields of `parse_entry` into one column.

    A driver reads one column several times faster than nine.
    """
    columns = log.c
    fields: list[sa.ColumnElement[Any]] = [
        *(
            columns.id,
            columns.job_id,
            columns.trigger_time,
            columns.handle_time,
            columns.trigger_code,
            _build_outcome_expression(log),
        ),
        *(
            columns.executor_fail_retry_count,
            columns.executor_sharding_param,
            sa.func.substr(columns.trigger_msg, 1, _MESSAGE_PREFIX_LENGTH),
        ),
    ]
    texts: list[sa.ColumnElement[str]] = [sa.func.coalesce(cast_to_text(field), "") for field in fields]
    return reduce(lambda line, text: line + "|" + text, texts)


def cast_to_text(column: sa.ColumnElement[Any]) -> sa.ColumnElement[str]:
    return sa.cast(column, sa.String)


def parse_line_id(line: str) -> int:
    return int(line[: line.index("|")])


def parse_entry(line: str, clock: WallClock, now: float) -> XxlJobLogEntry:
    """Parse a `line` selected by `build_line_expression`. Raise ValueError if it is invalid."""
    row_id, job, trigger_time, handle_time, code, outcome, retries, sharding, message = line.split("|", 8)
    # In an hour that daylight saving repeats, crons fire in the second occurrence. Use it unless it is after `now`.
    trigger_timestamp = clock.parse_timestamp(trigger_time, now - HOUR + MINUTE)
    end_timestamp = trigger_timestamp
    if handle_time and handle_time != trigger_time:
        end_timestamp = max(trigger_timestamp, clock.parse_timestamp(handle_time, trigger_timestamp - MINUTE))
    if not 0 < trigger_timestamp < _MAX_TIMESTAMP:
        raise ValueError(f"trigger_time is {trigger_time!r}; expected an epoch time from 1 to {_MAX_TIMESTAMP:.0f}")
    shard_index, shard_count = _parse_sharding(sharding)
    return XxlJobLogEntry(
        int(row_id),
        sys.intern(job),
        TriggerType.NOT_YET_WRITTEN if code == "0" and not message else _parse_trigger_type(message),
        shard_index,
        shard_count,
        int(retries or 0),
        trigger_timestamp,
        min(end_timestamp, _MAX_TIMESTAMP),
        _OUTCOME_BY_VALUE[outcome],
        code not in ("200", "0"),
    )


def _build_outcome_expression(log: sa.TableClause) -> sa.ColumnElement[str]:
    columns = log.c
    result = sa.case(
        (
            sa.or_(*(columns.handle_msg.like(f"%{text}%") for text in _MANUAL_KILL_MESSAGES)),
            DispatchOutcome.KILLED.value,
        ),
        (columns.handle_msg.like(f"%{_BLOCK_STRATEGY_MESSAGE}%job not executed%"), DispatchOutcome.DISCARDED.value),
        else_=DispatchOutcome.FAILED.value,
    )
    return sa.case(
        (columns.handle_code == SUCCESS_CODE, DispatchOutcome.SUCCEEDED.value),
        (columns.handle_code != 0, result),
        (columns.trigger_code.in_([0, SUCCESS_CODE]), DispatchOutcome.OPEN.value),
        (columns.trigger_msg.like(f"%{_BLOCK_STRATEGY_MESSAGE}%"), DispatchOutcome.DISCARDED.value),
        (columns.trigger_msg.like("%Read timed out%"), DispatchOutcome.TIMED_OUT.value),
        else_=DispatchOutcome.FAILED.value,
    )


@lru_cache(maxsize=1024)
def _parse_trigger_type(message: str) -> TriggerType:
    # Use only the first line, because the retry label is also appended to the message of the failed row.
    return _TRIGGER_TYPE_BY_LABEL.get(message.partition("<br>")[0].partition("：")[2].strip(), TriggerType.UNKNOWN)


@lru_cache(maxsize=1024)
def _parse_sharding(sharding: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", sharding)
    return (int(match[1]), int(match[2])) if match and int(match[1]) < int(match[2]) else (0, 1)
