"""The incremental reader of the spool files that `healthmon wrap` appends to, and of its markers."""

import fcntl
import os
import re
import stat
from pathlib import Path
from typing import Annotated, BinaryIO
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from healthmon.model.runs import Origin, Run, RunState, Task, TaskState
from healthmon.sources.run_summary import summarise_run
from healthmon.wrap import MARKER_SUFFIX, MAX_NAME_LENGTH

MAX_BYTES_PER_READ = 4_000_000  # per file: about 15,000 runs

_LOST_RUN_STATUS = -1  # sentinel exit status of a run whose wrapper terminated without an end record
_MARKER_FILE_NAME = re.compile(
    r"[\d-]{11}(?P<id>[0-9a-f]+),(?P<started>.*?),(?P<manual>.),(?P<ended>.*?),(?P<status>.*?),(?P<name>.*)\.marker"
)
_Timestamp = Annotated[float, msgspec.Meta(gt=0, lt=2**33)]


class SpoolRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A spool line that records the start of a run or, if `status` is set, its end."""

    id: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
    started: _Timestamp
    manual: bool = False
    utc_offset: int | None = None
    ended: _Timestamp | None = None
    status: int | None = None

    @property
    def key(self) -> str:
        return f"{self.id:x}"

    def build_run(self) -> Run:
        state = RunState.RUNNING if self.status is None else RunState.FAILED if self.status else RunState.SUCCEEDED
        ended = self.ended and max(self.ended, self.started)  # the clock may have been set back
        origin = Origin.MANUAL if self.manual else Origin.SCHEDULED
        run = Run(self.key, self.name, state, self.started, self.started, ended, origin=origin)
        return summarise_run(run, [Task(self.name, TaskState(state.value), self.started, ended)])


class SpoolFileCursor(msgspec.Struct, omit_defaults=True):
    """The read offset in one spool file, and the runs that are still open in it."""

    offset: int = 0  # in a marker, 1 once its name has been read
    running: dict[int, SpoolRecord] = {}


class SpoolFileUpdate(msgspec.Struct):
    owner_uid: int
    records: dict[int, SpoolRecord] = {}  # the latest record of each run
    invalid_line_count: int = 0
    has_more_lines: bool = False


_DECODER = msgspec.json.Decoder(SpoolRecord)


def read_spool_file(path: Path, cursor: SpoolFileCursor, now: float) -> SpoolFileUpdate:
    """Return the next changes in the spool file or marker `path`, and advance `cursor`. Raise OSError if unreadable."""
    is_marker = path.suffix == MARKER_SUFFIX
    if is_marker and cursor.offset and not cursor.running:
        return SpoolFileUpdate(0)
    # Any user can create any type of file in the spool, such as a symlink or a FIFO.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "expected a regular file")
        update = SpoolFileUpdate(status.st_uid)
        previously_running = set(cursor.running)
        if not is_marker:
            cursor.offset = 0 if status.st_size < cursor.offset else cursor.offset
            _read_new_records(file, cursor, update)
        elif not cursor.offset:
            cursor.offset = 1
            if record := _parse_marker(path.name):
                _apply_record(record, cursor, update)
        if update.has_more_lines:
            return update
        unlocked_ids = [run_id for run_id in cursor.running if not _is_locked(file, run_id)]
        # A wrapper writes its end record before it releases the lock, so read again after the lock check.
        if unlocked_ids and not is_marker:
            _read_new_records(file, cursor, update)
    for run_id in () if update.has_more_lines else unlocked_ids:
        if record := cursor.running.pop(run_id, None):
            update.records[run_id] = _find_end_marker(path, record, status.st_uid) or replace(
                record, status=_LOST_RUN_STATUS, ended=now if run_id in previously_running else None
            )
    return update


def _read_new_records(file: BinaryIO, cursor: SpoolFileCursor, update: SpoolFileUpdate) -> None:
    file.seek(cursor.offset)
    content = file.read(MAX_BYTES_PER_READ)
    complete_lines, newline, _ = content.rpartition(b"\n")
    update.has_more_lines = len(content) == MAX_BYTES_PER_READ
    if update.has_more_lines and not newline:
        raise OSError(0, f"the line at offset {cursor.offset} exceeds {MAX_BYTES_PER_READ:,} bytes")
    cursor.offset += len(complete_lines + newline)
    for line in filter(None, complete_lines.split(b"\n")):
        try:
            _apply_record(_DECODER.decode(line), cursor, update)
        except (ValueError, RecursionError):
            update.invalid_line_count += 1


def _apply_record(record: SpoolRecord, cursor: SpoolFileCursor, update: SpoolFileUpdate) -> None:
    update.records[record.id] = record
    if record.status is None:
        cursor.running[record.id] = record
    else:
        cursor.running.pop(record.id, None)


def _parse_marker(file_name: str, default_name: str = "") -> SpoolRecord | None:
    """Return the record in a marker's `file_name`, or None if it is invalid or, with no `default_name`, has no name."""
    if not (match := _MARKER_FILE_NAME.fullmatch(file_name)):
        return None
    fields = {key: value for key, value in match.groupdict().items() if value}
    try:
        return msgspec.convert(
            fields | {"id": int(match["id"], 16), "name": unquote(match["name"]) or default_name},
            SpoolRecord,
            strict=False,
        )
    except msgspec.ValidationError:
        return None


def _find_end_marker(start_path: Path, record: SpoolRecord, owner_uid: int) -> SpoolRecord | None:
    """Return `record` with the outcome in its marker, or None if `owner_uid` has no such marker."""
    for path in start_path.parent.glob(f"*-{record.key},*{MARKER_SUFFIX}"):
        marker = _parse_marker(path.name, record.name)
        if marker and marker.status is not None and path.lstat().st_uid == owner_uid:
            return replace(record, ended=marker.ended, status=marker.status)
    return None


def _is_locked(file: BinaryIO, run_id: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, run_id)  # closing the file releases this lock
    except (BlockingIOError, PermissionError):
        return True
    return False
