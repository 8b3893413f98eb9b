"""Helpers that capture a source's SELECT statements and check their query plans."""

import re
from contextlib import contextmanager

import sqlalchemy as sa

_INDEX_SCANS = ("Index Scan", "Index Only Scan")
_MAX_ESTIMATED_ROWS = 1000  # for an index range scan, in tables of a few thousand rows


@contextmanager
def capture_selects(url):
    """Yield a list that collects the (statement, parameters) of each SELECT sent to the database of `url`."""
    database, selects = sa.make_url(url).database, []

    def record_select(connection, cursor, statement, parameters, context, executemany):
        if connection.engine.url.database == database and re.match(r"[\s(]*(select|with)\b", statement, re.I):
            selects.append((statement, parameters))

    sa.event.listen(sa.Engine, "before_cursor_execute", record_select)
    try:
        yield selects
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record_select)


def assert_no_scans(url, tables, action):
    """Return `action()`, and fail if one of its SELECTs would scan much of one of `tables` or of its indexes.

    Planners prefer to scan small tables, so insert a few thousand rows into `tables` first.
    """
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    is_postgres = engine.dialect.name == "postgresql"
    with engine.connect() as connection:
        for table in tables:
            connection.exec_driver_sql(f"analyze {table}" if is_postgres else f"analyze table {table}")
        with capture_selects(url) as selects:
            result = action()
        relevant_selects = [
            select for select in selects if any(re.search(rf"\b{table}\b", select[0]) for table in tables)
        ]
        assert relevant_selects, f"expected a SELECT on {' or '.join(tables)}, but captured none"
        for statement, parameters in relevant_selects:
            aliases = {alias: name for name, alias in re.findall(r"(\w+) AS (\w+)", statement) if name in tables}
            scans = (_find_postgres_scans if is_postgres else _find_mysql_scans)(connection, statement, parameters)
            scanned_tables = {aliases.get(name, name) for name in scans} & set(tables)
            assert not scanned_tables, (
                f"statement scans {', '.join(sorted(scanned_tables))}:\n{statement}\n{parameters}"
            )
    return result


def _find_postgres_scans(connection, statement, parameters):
    # A partial index contains only the requested rows, such as Airflow's open runs.
    partial_indexes = set(
        connection.scalars(sa.text("select indexrelid::regclass::text from pg_index where indpred is not null"))
    )

    def find_scans(node, has_limit):
        node_type = node["Node Type"]
        # Reading the first rows of an index, as max(id) does, does not count as a scan.
        is_full_index_scan = (
            node_type in _INDEX_SCANS and "Index Cond" not in node and (not has_limit or "Filter" in node)
        )
        has_many_rows = "Relation Name" in node and not has_limit and node["Plan Rows"] > _MAX_ESTIMATED_ROWS
        if (
            node_type == "Seq Scan"
            or has_many_rows
            or (is_full_index_scan and node["Index Name"] not in partial_indexes)
        ):
            yield node["Relation Name"]
        for child in node.get("Plans", ()):
            yield from find_scans(child, node_type == "Limit")

    return find_scans(
        connection.exec_driver_sql(f"explain (format json) {statement}", parameters).scalar()[0]["Plan"], False
    )


def _find_mysql_scans(connection, statement, parameters):
    has_limit = re.search(r"\blimit\b", statement, re.I)
    for step in connection.exec_driver_sql(f"explain {statement}", parameters).mappings().all():
        has_filter = "Using where" in (step["Extra"] or "")
        has_many_rows = (
            not has_limit and int(str(step["rows"] or 0).split()[0]) > _MAX_ESTIMATED_ROWS
        )  # MariaDB may add "(5%)"
        if step["type"] == "ALL" or has_many_rows or (step["type"] == "index" and (has_filter or not has_limit)):
            yield step["table"]
