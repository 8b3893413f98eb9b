"""Azkaban's tables, and the statements that read its runs."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import sqlalchemy as sa

from healthmon.model.runs import OPEN_STATES
from healthmon.sources.azkaban.blobs import limit_blob_size
from healthmon.sources.azkaban.executions import RUN_STATE_BY_STATUS, AzkabanStatus, ExecutionRow
from healthmon.sources.database import Database
from healthmon.sources.grants import get_optional_table, get_required_table
from healthmon.sources.id_queries import build_id_filter, build_in_filter, split_into_chunks
from healthmon.sources.polling import RowQuery


class AzkabanTables:
    def __init__(self, database: Database) -> None:
        required_columns = [name for name in ExecutionRow._fields if name not in ExecutionRow._field_defaults]
        self.runs = get_required_table(database, "execution_flows", f"{' '.join(required_columns)} enc_type flow_data")
        self.projects = get_required_table(database, "projects", "id name active version last_modified_by")
        self.project_flows = get_required_table(
            database, "project_flows", "project_id version flow_id encoding_type json"
        )
        self.triggers = get_required_table(database, "triggers", "trigger_id trigger_source enc_type data")
        self.executors = get_optional_table(database, "executors", "id host port active")
        self._jobs = get_optional_table(database, "execution_jobs", "exec_id status attempt")
        self.id = self.runs.c.exec_id
        select = sa.select(*(self.runs.c[name] for name in ExecutionRow._fields if name in self.runs.c))
        self.run_query = RowQuery(
            "runs", select, ExecutionRow, self.id, [self.runs.c.submit_time], attrgetter("exec_id")
        )

    def read_unfinished(self, connection: sa.Connection) -> list[ExecutionRow]:
        status, end = self.runs.c.status, self.runs.c.end_time
        codes = [int(code) for code, state in RUN_STATE_BY_STATUS.items() if code and state in OPEN_STATES]
        conditions = (status.in_(codes), (end <= 0) | end.is_(None))
        return list({row for condition in conditions for row in self.run_query.read_rows(connection, condition)})

    def read_ended_before(
        self, connection: sa.Connection, before: tuple[int, ...], since: int, limit: int
    ) -> list[ExecutionRow]:
        """Return up to `limit` rows that ended between `since` and `before`, newest first.

        `before` is an (end time, id) pair, because many runs may end in the same millisecond.
        """
        end = self.runs.c.end_time
        where = end.between(since, before[0]) & ((end < before[0]) | (self.id < before[1]))
        return self.run_query.read_rows(connection, where, order_by=[end.desc(), self.id.desc()], limit=limit)

    def read_previous_submit_time(self, connection: sa.Connection, run: ExecutionRow) -> int | None:
        """Return the submit time of the previous execution with the same flow and user as `run`."""
        runs = self.runs.c
        same_flow_and_user = (
            runs.project_id == run.project_id,
            runs.flow_id == run.flow_id,
            runs.submit_user == run.submit_user,
        )
        query = (
            sa.select(runs.submit_time)
            .where(*same_flow_and_user, self.id < run.exec_id)
            .order_by(self.id.desc())
            .limit(1)
        )
        submit_time: int | None = connection.scalar(query)
        return submit_time

    def read_blobs(
        self, connection: sa.Connection, ids: Sequence[int]
    ) -> Iterator[tuple[int, bytes | None, int | None]]:
        query = sa.select(self.id, limit_blob_size(self.runs.c.flow_data), self.runs.c.enc_type)
        for id_chunk in split_into_chunks(ids, 200):
            yield from connection.execute(query.where(build_in_filter(self.id, id_chunk))).all()

    def count_jobs_of_successful_runs(self, connection: sa.Connection, ids: Sequence[int]) -> dict[int, int]:
        """Return the job count by execution id, for those of `ids` whose jobs all succeeded at the first attempt."""
        if self._jobs is None:
            return {}
        jobs = self._jobs.c
        is_first_attempt_success = sa.case(
            ((jobs.status == int(AzkabanStatus.SUCCEEDED)) & (jobs.attempt == 0), 1), else_=0
        )
        query = (
            sa.select(jobs.exec_id, sa.func.count())
            .group_by(jobs.exec_id)
            .having(sa.func.min(is_first_attempt_success) == 1)
        )
        return {
            exec_id: job_count
            for id_chunk in split_into_chunks(sorted(ids), 2000)
            for exec_id, job_count in connection.execute(query.where(build_id_filter(jobs.exec_id, id_chunk))).all()
        }
