"""Detection of changed runs from the `log` table and from a cyclic scan, as Airflow indexes no modification time."""

from collections.abc import Iterable
from operator import itemgetter

import msgspec
import sqlalchemy as sa

from healthmon.sources.airflow.audit_log import AirflowAuditLog
from healthmon.sources.airflow.rows import AirflowRowReader, DagRunRow
from healthmon.sources.airflow.schema import AirflowSchema
from healthmon.sources.id_queries import read_max_id
from healthmon.sources.polling import Poll, RowQuery
from healthmon.utils.units import MINUTE

LOG_ROWS_PER_BATCH = 20_000
SCAN_BATCH_SIZE = 500  # finished runs compared at each poll
SCAN_DEPTH = 50_000  # number of newest run ids that the scan covers


class AirflowState(msgspec.Struct, omit_defaults=True):
    """The progress of the cyclic scan."""

    scan_below_id: int | None = None  # None between two cycles
    scanned_row_count: int = 0
    scan_start_time: float = 0.0
    scanned_until: float = 0.0  # every manual change before this time has been detected


class AirflowChangeDetector:
    def __init__(self, schema: AirflowSchema, row_reader: AirflowRowReader, audit_log: AirflowAuditLog) -> None:
        self._schema, self._row_reader, self._audit_log = schema, row_reader, audit_log
        log = schema.log_table.c
        select = sa.select(log.id, log.event, log.dag_id, log.run_id if "run_id" in log else log.execution_date)
        self.log_query = RowQuery("log", select, lambda *values: values, log.id, get_id=itemgetter(0))
        self._fingerprints: dict[int, int] = {}  # of the rows that the scan covers, by id

    def read_logged_runs(self, poll: Poll[AirflowState], loaded_rows: Iterable[DagRunRow]) -> list[DagRunRow]:
        """Return the runs that new log rows reference. Tasks also write log rows, so this detects every rerun."""
        schema, connection = self._schema, poll.connection
        entries = poll.read_unseen_rows(self.log_query, LOG_ROWS_PER_BATCH)
        keys = self._audit_log.read_new_events(connection, [(entry[0], entry[1]) for entry in entries])
        logged_pairs = {(dag_id, run) for _, _, dag_id, run in entries if dag_id and run}
        if "run_id" in schema.log_table.c:
            keys, logged_pairs = keys | logged_pairs, set()
        loaded_by_key = {(row.dag_id, row.run_id): row for row in loaded_rows}
        return [
            *(loaded_by_key[key] for key in keys & loaded_by_key.keys()),
            *self._row_reader.read_runs_by_column(connection, schema.run_table.c.run_id, keys - loaded_by_key.keys()),
            *self._row_reader.read_runs_by_column(connection, schema.logical_date, logged_pairs),
        ]

    def restart_scan(self, poll: Poll[AirflowState]) -> None:
        poll.cursor.state = AirflowState(scanned_until=poll.visible_until)
        self._fingerprints.clear()

    def record_fingerprints(self, poll: Poll[AirflowState], rows: Iterable[DagRunRow]) -> None:
        """Record that `rows` have been read, so that the scan returns them only if they change again."""
        min_id = poll.cursor.high_water_marks["runs"].max_id - SCAN_DEPTH
        self._fingerprints.update((row.id, _compute_fingerprint(row)) for row in rows if row.id > min_id)

    def scan_recent_runs(self, poll: Poll[AirflowState]) -> list[DagRunRow]:
        """Return the changed runs in the next batch of a cyclic scan of the newest runs.

        This detects changes without a log row, such as those made through the CLI or SQL.
        """
        state, id_column = poll.state, self._schema.run_table.c.id
        if state.scan_below_id is None:
            state.scan_below_id = read_max_id(poll.connection, id_column) + 1
            state.scanned_row_count, state.scan_start_time = 0, poll.visible_until
        rows = self._row_reader.run_query.read_rows(
            poll.connection, id_column < state.scan_below_id, order_by=[id_column.desc()], limit=SCAN_BATCH_SIZE
        )
        changed_rows = [row for row in rows if self._has_changed(row, state.scanned_until)]
        self._fingerprints.update((row.id, _compute_fingerprint(row)) for row in rows)
        state.scanned_row_count += len(rows)
        state.scan_below_id = lowest_id = rows[-1].id if rows else state.scan_below_id
        if len(rows) < SCAN_BATCH_SIZE or state.scanned_row_count >= SCAN_DEPTH:
            self._fingerprints = {row_id: value for row_id, value in self._fingerprints.items() if row_id >= lowest_id}
            state.scan_below_id, state.scanned_until = None, state.scan_start_time
        return changed_rows

    def _has_changed(self, row: DagRunRow, scanned_until: float) -> bool:
        if row.id in self._fingerprints:
            return self._fingerprints[row.id] != _compute_fingerprint(row)
        return (row.updated_at or 0.0) > scanned_until - MINUTE


def _compute_fingerprint(row: DagRunRow) -> int:
    return hash((row.state, row.ended_at, row.updated_at, row.clear_count))
