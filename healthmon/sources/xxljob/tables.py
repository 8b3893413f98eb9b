"""XXL-JOB's tables, and the statements that read its log.

Before 2.5 the log has no index by job, so no statement relies on one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from healthmon.sources.database import Database
from healthmon.sources.grants import get_optional_table, get_required_table
from healthmon.sources.polling import RowQuery
from healthmon.sources.xxljob.log_rows import SUCCESS_CODE, build_line_expression, cast_to_text, parse_line_id

_LOG_COLUMNS = (
    "id job_id executor_sharding_param executor_fail_retry_count "
    "trigger_time trigger_code trigger_msg handle_time handle_code handle_msg"
)
_JOB_COLUMNS = (
    "id job_group author update_time executor_handler child_jobid trigger_status trigger_last_time trigger_next_time"
)
_SCAN_BATCH_SIZE = 50_000

JobRow = sa.Row[*tuple[Any, ...]]


class XxlJobTables:
    def __init__(self, database: Database) -> None:
        columns = database.get_column_names("xxl_job_info")
        self.has_schedule_types = "schedule_conf" in columns or "job_cron" not in columns  # an upgrade may leave both
        schedule = "schedule_type schedule_conf" if self.has_schedule_types else "job_cron"
        self._name_column = "name" if "name" in columns and "job_desc" not in columns else "job_desc"  # renamed in 3.5
        self.log = get_required_table(database, "xxl_job_log", _LOG_COLUMNS)
        self.jobs = get_required_table(database, "xxl_job_info", f"{_JOB_COLUMNS} {self._name_column} {schedule}")
        self.groups = get_required_table(database, "xxl_job_group", "id app_name address_type")
        self.registry = get_optional_table(
            database, "xxl_job_registry", "registry_group registry_key registry_value update_time"
        )
        self.report = get_optional_table(database, "xxl_job_log_report", "id trigger_day")
        self.id = self.log.c.id
        self.line_query = RowQuery(
            "runs",
            sa.select(build_line_expression(self.log)),
            str,
            self.id,
            [self.log.c.job_id, self.log.c.trigger_time],
            parse_line_id,
        )

    @property
    def layout_versions(self) -> str:
        """The XXL-JOB versions that have these columns."""
        if not self.has_schedule_types:
            return "2.2"
        return "3.5" if self._name_column == "name" else "2.3 to 3.4"

    def read_job_rows(self, connection: sa.Connection) -> Sequence[JobRow]:
        jobs, groups = self.jobs.c, self.groups.c
        schedule_type = jobs.schedule_type if self.has_schedule_types else sa.literal("CRON")
        schedule_conf = jobs.schedule_conf if self.has_schedule_types else jobs.job_cron
        query = sa.select(
            *(
                (cast_to_text(jobs[name]) if name == "update_time" else jobs[name]).label(name)
                for name in _JOB_COLUMNS.split()
            ),
            jobs[self._name_column].label("name"),
            schedule_type.label("schedule_type"),
            schedule_conf.label("schedule_conf"),
            groups.app_name.label("app_name"),
        )
        joined = self.jobs.outerjoin(self.groups, groups.id == jobs.job_group)
        return connection.execute(query.select_from(joined).order_by(jobs.id)).all()

    def read_unfinished(self, connection: sa.Connection, max_id: int) -> list[str]:
        """Return the dispatched rows without a result, up to `max_id`.

        The scan is batched, because the handle_code index also matches every failed dispatch.
        """
        no_result = self.log.c.handle_code == 0
        lines: list[str] = []
        range_start_id = 0
        while range_start_id <= max_id:
            range_end_query = (
                sa.select(self.id)
                .where(no_result, self.id >= range_start_id)
                .order_by(self.id)
                .offset(_SCAN_BATCH_SIZE)
                .limit(1)
            )
            range_end_id = connection.scalar(range_end_query) or max_id
            lines += self.line_query.read_rows(
                connection,
                no_result
                & self.id.between(range_start_id, range_end_id)
                & self.log.c.trigger_code.in_([0, SUCCESS_CODE]),
            )
            range_start_id = range_end_id + 1
        return lines

    def read_min_id_since(self, connection: sa.Connection, range_boundaries: Sequence[str]) -> int | None:
        """Return the lowest id of the rows triggered at or after `range_boundaries[0]`, or None.

        Ids are not necessarily in time order, so all those rows are scanned, with one query for each time range.
        """
        time_column = self.log.c.trigger_time
        ranges = [
            *(
                time_column.between(_build_time_literal(start), _build_time_literal(end))
                for start, end in pairwise(range_boundaries)
            ),
            time_column >= _build_time_literal(range_boundaries[-1]),
        ]
        min_id_query = sa.select(sa.func.min(self.id + 0))  # adding 0 prevents a primary key scan
        min_ids = (connection.scalar(min_id_query.where(time_range)) for time_range in ranges)
        return min((row_id for row_id in min_ids if row_id is not None), default=None)

    def read_last_id_before(self, connection: sa.Connection, stored_time: str) -> int:
        time_column = self.log.c.trigger_time
        query = (
            sa.select(self.id)
            .where(time_column < _build_time_literal(stored_time))
            .order_by(time_column.desc(), self.id.desc())
            .limit(1)
        )
        return connection.scalar(query) or 0

    def read_admin_heartbeat(self, connection: sa.Connection) -> str | None:
        """Return the admin's last heartbeat time, or None.

        From 2.3, an admin updates each automatically registered group every 30 s.
        """
        groups = self.groups.c
        if "update_time" not in groups:
            return None
        return connection.scalar(
            sa.select(cast_to_text(sa.func.max(groups.update_time))).where(groups.address_type == 0)
        )

    def read_executors(self, connection: sa.Connection) -> Sequence[tuple[str, str, str | None]]:
        """Return the application, address and last heartbeat time of each executor."""
        if self.registry is None:
            return ()
        registry = self.registry.c
        query = sa.select(registry.registry_key, registry.registry_value, cast_to_text(registry.update_time))
        rows = connection.execute(query.where(registry.registry_group == "EXECUTOR").order_by(registry.update_time))
        return [(application, address, heartbeat_time) for application, address, heartbeat_time in rows]


def _build_time_literal(stored_time: str) -> sa.ColumnElement[str]:
    """Return `stored_time` as an inline SQL literal, so that PostgreSQL infers the column's type for it."""
    return sa.literal(stored_time, literal_execute=True)
