"""The cron reader, which takes schedules from crontab files and runs from the spool of `healthmon wrap`."""

import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

import msgspec
from tzlocal import get_localzone_name

from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.model.workflows import Workflow, WorkflowState
from healthmon.sources.cron.files import CrontabFile, detect_daemon, read_crontabs
from healthmon.sources.cron.jobs import CronJob, CronJobReader, resolve_uids
from healthmon.sources.cron.spool import SpoolFileCursor, SpoolFileUpdate, SpoolRecord, read_spool_file
from healthmon.sources.cron.spool_directory import SpoolDirectory
from healthmon.sources.naive_times import ObservedUtcOffset, format_utc_offset
from healthmon.sources.polling import HistoryLoad, HistoryPage, Poll, RowId, SchedulerReader, TrackedRun
from healthmon.utils.units import DAY, format_iso_time
from healthmon.wrap import DEFAULT_SPOOL, MARKER_SUFFIX, SPOOL_RETENTION_SECONDS

_START_RECORD_DELAY_SECONDS = 10  # the usual maximum from a fire time until the wrapper has recorded the start


class CronState(msgspec.Struct, omit_defaults=True):
    spool_path: str = ""  # the directory of `spool_files`
    spool_files: dict[str, SpoolFileCursor] = {}  # by file name
    last_start_times: dict[str, float] = {}  # by job
    listed_jobs: list[str] = []  # the jobs that were in a crontab at the previous poll
    removal_times: dict[str, float] = {}  # by job, the time at which its line's removal was detected


class CronReader(SchedulerReader[TrackedRun, CronState]):
    """A run's `row_id` is the name of its spool file, a slash and its key. A file's name starts with its date."""

    kind = "cron"
    state_type = CronState

    def __init__(self, settings: SourceSettings) -> None:
        self._crontabs = settings.crontabs
        self._spool = settings.spool or DEFAULT_SPOOL
        self._daemon = settings.daemon or detect_daemon()
        configured_zone = settings.schedule_timezone or settings.timezone
        self._zone = configured_zone or get_localzone_name() or "UTC"
        self._is_zone_configured = configured_zone is not None
        self._files: list[CrontabFile] = []
        self._jobs: dict[str, CronJob] = {}
        self._job_warnings: list[str] = []
        self._directory: SpoolDirectory  # as of the current poll
        self._refresh_jobs([])

    @property
    def description(self) -> str:
        zone_suffix = "" if self._is_zone_configured else " (this machine's)"
        return f"{self._daemon} rules, {self._zone}{zone_suffix}, spool {self._spool}"

    def prepare_poll(self, poll: Poll[CronState]) -> None:
        """Read the crontabs, which decide whose records are valid, and list the spool."""
        self._refresh_jobs(poll.catalog_warnings)
        state, self._directory = poll.state, SpoolDirectory(self._spool)
        if state.spool_files and state.spool_path == str(self._spool):
            self._directory.check_mounted(max(state.last_start_times.values(), default=0.0))
        if self._directory.write_error:
            poll.catalog_warnings.append(self._directory.write_error)
        state.spool_path = str(self._spool)
        for name in state.spool_files.keys() - self._directory.file_names:
            del state.spool_files[name]

    def read_rows_by_id(self, poll: Poll[CronState], ids: Collection[RowId]) -> list[TrackedRun]:
        """Return the open runs whose file still exists, as unchanged. The end of a run is a new line."""
        return [TrackedRun(row_id) for row_id in ids if str(row_id).partition("/")[0] in poll.state.spool_files]

    def read_new_rows(self, poll: Poll[CronState], rechecked_rows: Sequence[TrackedRun]) -> list[TrackedRun]:
        (unloaded_date,) = poll.cursor.history.position if poll.cursor.history else ("",)
        runs, unread_date = self._read_days(
            poll, (name for name in self._directory.file_names if name[:10] > unloaded_date)
        )
        poll.has_more_rows = unread_date is not None
        return runs

    def read_history_page(self, poll: Poll[CronState], history: HistoryLoad) -> HistoryPage[TrackedRun]:
        """Return the runs of the next days. The position is the newest date that is not fully loaded."""
        names = (
            name for name in self._directory.file_names if not history.position or name[:10] <= history.position[0]
        )
        runs, unread_date = self._read_days(poll, names)
        # A file is in chronological order, so a date that is partly read has a gap at its end.
        start_times = (
            tracked.run.submitted for tracked in runs if tracked.run and str(tracked.row_id)[:10] != unread_date
        )
        is_newest_date_unread = any(name[:10] == unread_date for name in self._directory.file_names[:1])
        position = (unread_date,) if unread_date else None
        return HistoryPage(runs, position, min(start_times, default=None), is_exclusive=is_newest_date_unread)

    def build_runs(self, poll: Poll[CronState], rows: Sequence[TrackedRun]) -> Sequence[TrackedRun]:
        poll.refresh_catalog()  # the crontabs are read at every poll
        return rows

    def read_catalog(self, poll: Poll[CronState]) -> Iterator[Workflow]:
        """Yield the workflows of crontab jobs and of jobs started otherwise, as by a script or a systemd timer."""
        state, jobs = poll.state, self._jobs
        state.removal_times |= dict.fromkeys(set(state.listed_jobs) - jobs.keys(), poll.now)
        state.listed_jobs = list(jobs)
        expiry_time = min(poll.since, poll.now - SPOOL_RETENTION_SECONDS)
        state.last_start_times = {name: time for name, time in state.last_start_times.items() if time > expiry_time}
        state.removal_times = {
            name: time for name, time in state.removal_times.items() if state.last_start_times.get(name, time) < time
        }
        for name, job in jobs.items():
            has_no_runs = name not in state.last_start_times and job.workflow.active_schedule
            if has_no_runs and (spool := Path(job.spool or DEFAULT_SPOOL)) != self._spool:
                poll.catalog_warnings.append(
                    f"job {name!r} has no runs: its spool directory is {spool}, but `spool` is {self._spool}"
                )
            yield self._build_workflow(poll, job)
        for name in sorted(state.last_start_times.keys() - jobs.keys()):
            yield Workflow(
                name, name, state=WorkflowState.DELETED if name in state.removal_times else WorkflowState.ACTIVE
            )

    def _refresh_jobs(self, warnings: list[str]) -> None:
        files = read_crontabs(self._crontabs, self._daemon, warnings, self._files)
        if files != self._files:
            self._files, self._job_warnings = files, []
            self._jobs = CronJobReader(self._zone, self._daemon, self._job_warnings).read_jobs(files)
        warnings += self._job_warnings
        if not self._jobs:
            warnings.append("`crontabs` has no monitored job; expected a line with `healthmon wrap NAME -- COMMAND`")

    def _build_workflow(self, poll: Poll[CronState], job: CronJob) -> Workflow:
        """Return the workflow of `job`. It is BROKEN if it has a fire time whose run may be impossible to record."""
        write_error = self._directory.find_write_error(job.users or ())
        if not write_error or poll.cursor.history:
            return job.workflow
        last_start_time = poll.state.last_start_times.get(job.workflow.key)
        fire_time = job.find_fire_time(max(last_start_time or 0.0, poll.since))
        is_due = fire_time is not None and fire_time <= poll.now
        if is_due or last_start_time is None:  # otherwise an ACL may allow the write
            poll.catalog_warnings.append(write_error)
        if fire_time is None or not is_due:
            return job.workflow
        unknown_since = fire_time - 1
        if poll.now < fire_time + _START_RECORD_DELAY_SECONDS:  # keep the fire time from being evaluated meanwhile
            poll.unreported_since = min(unknown_since, poll.unreported_since or unknown_since)
            return job.workflow
        return job.build_unrecorded_workflow(unknown_since, write_error)

    def _read_days(self, poll: Poll[CronState], file_names: Iterable[str]) -> tuple[list[TrackedRun], str | None]:
        """Read the new lines of `file_names`, one day at a time, until a page is full.

        Return the runs and the first date that has unread lines, or None.
        """
        runs: list[TrackedRun] = []
        last_start_times = poll.state.last_start_times
        for date, day_file_names in groupby(file_names, key=lambda name: name[:10]):
            if len(runs) >= self.page_size:
                return runs, date
            for name in day_file_names:
                update = self._read_file(poll, name)
                for record in self._select_valid_records(poll, update):
                    run = record.build_run()
                    if poll.is_reportable(row_id := f"{name}/{run.key}", run):
                        runs.append(TrackedRun(row_id, run))
                        last_start_times[record.name] = max(record.started, last_start_times.get(record.name, 0))
                if update.has_more_lines:
                    return runs, date
        return runs, None

    def _read_file(self, poll: Poll[CronState], file_name: str) -> SpoolFileUpdate:
        path = self._spool / file_name
        file_cursor = poll.state.spool_files.setdefault(file_name, SpoolFileCursor())
        if (
            path.suffix == MARKER_SUFFIX
            and not file_cursor.offset
            and file_name[:10] >= format_iso_time(poll.now - DAY)[:10]
        ):
            poll.row_warnings.append(
                f"`healthmon wrap` could not append to its file in {self._spool}; check the free space and the quota"
            )
        try:
            update = read_spool_file(path, file_cursor, poll.now)
        except FileNotFoundError:  # a wrapper has renamed or deleted it since the listing
            return SpoolFileUpdate(0)
        except OSError as error:
            message = f"cannot read {path}: {error.strerror}"
            if self._has_job_records(path):
                raise SourceError(message) from None
            poll.catalog_warnings.append(message)
            return SpoolFileUpdate(0)
        if update.invalid_line_count:
            poll.row_warnings.append(
                f"{path}: {update.invalid_line_count} invalid lines were skipped; expected one JSON run record per line"
            )
        return update

    def _has_job_records(self, path: Path) -> bool:
        """Return whether `path` may have runs of a monitored job. Any other file must not make the source fail."""
        with suppress(OSError):
            status = path.lstat()
            job_uids = map(resolve_uids, {job.users for job in self._jobs.values()})
            return bool(stat.S_ISREG(status.st_mode) and status.st_size) and (
                status.st_uid in self._directory.trusted_uids
                or any(uids is None or status.st_uid in uids for uids in job_uids)
            )
        return True

    def _select_valid_records(self, poll: Poll[CronState], update: SpoolFileUpdate) -> Iterator[SpoolRecord]:
        # Cache per call only: an account can be created or recreated without a crontab change.
        resolve_cached_uids = cache(resolve_uids)
        for record in update.records.values():
            job = self._jobs.get(record.name)
            # Check the file's owner, or any user could report a success for another user's job.
            if (
                job
                and (uids := resolve_cached_uids(job.users)) is not None
                and update.owner_uid not in uids | self._directory.trusted_uids
            ):
                poll.row_warnings.append(
                    f"runs of job {record.name!r} are ignored: their spool file is owned by uid {update.owner_uid}, "
                    f"expected one of {sorted(uids | self._directory.trusted_uids)}"
                )
                continue
            if job and job.workflow.active_schedule and poll.now - record.started < DAY:
                self._check_zone(record)
            yield record

    def _check_zone(self, record: SpoolRecord) -> None:
        """Raise SourceError if the UTC offset of `record` contradicts the local timezone, as it can in a container."""
        if (
            self._is_zone_configured
            or record.utc_offset is None
            or ObservedUtcOffset(record.utc_offset, record.started).is_offset_of(self._zone)
        ):
            return
        raise SourceError(
            f"the cron host's offset is UTC{format_utc_offset(record.utc_offset)}, "
            f"but the local timezone is {self._zone}; "
            "set `timezone` to the timezone of the cron host"
        )
