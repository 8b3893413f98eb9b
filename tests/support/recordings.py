"""The loader of recordings, which are rows that real schedulers wrote.

A recording is a directory with a manifest and one gzipped JSON Lines file for each table: every value as the server
printed it, and bytes as base64. A recording of a live test also contains the catalog of its tables. Recordings of
third-party data are kept in the directory that HEALTHMON_RECORDINGS names.
"""

import base64
import gzip
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import pytest
import sqlalchemy as sa

from dev.testing.catalogs import create_schema, get_catalog_path, read_catalog

DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def get_recording_path(name):
    if (bundled_path := DATA_DIRECTORY / "recordings" / name).is_dir():
        return bundled_path
    if not (external_directory := os.environ.get("HEALTHMON_RECORDINGS")):
        pytest.skip(f"set HEALTHMON_RECORDINGS to the directory that contains the recording {name}")
    return Path(external_directory, name)


def read_manifest(name):
    return json.loads((get_recording_path(name) / "manifest.json").read_bytes())


def read_expected_results(name):
    """Return the expected results that are stored with the recording `name`."""
    return json.loads((get_recording_path(name) / "truth.json").read_bytes())


def read_lines(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def load_recording(url, name):
    """Create the recording's tables at `url` and insert its rows, using the catalog for the dialect of `url`."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    recorded_catalog = read_manifest(name)["schema"].removesuffix(".json")
    target_catalog = (
        recorded_catalog if engine.name == "sqlite" else f"{recorded_catalog.rpartition('-')[0]}-{engine.name}"
    )
    if not (catalog := get_recording_path(name) / f"{target_catalog}.json").exists():
        catalog = get_catalog_path(target_catalog)
    create_schema(url, catalog)
    with engine.begin() as connection:
        if engine.name == "mysql":
            connection.exec_driver_sql("set time_zone = '+00:00'")
        for table, spec in read_catalog(catalog)["tables"].items():
            if (path := get_recording_path(name) / f"{table}.jsonl.gz").exists():
                _insert_rows(connection, table, spec["columns"], read_lines(path))


def _insert_rows(connection, table, columns, rows):
    backend = connection.engine.name
    quote = connection.dialect.identifier_preparer.quote_identifier
    columns = [column for column in columns if column["name"] in rows[0]]
    names = ", ".join(quote(column["name"]) for column in columns)
    placeholders = ", ".join(["?" if backend == "sqlite" else "%s"] * len(columns))
    connection.exec_driver_sql(
        f"insert into {quote(table)} ({names}) values ({placeholders})",
        [tuple(_convert_value(row[column["name"]], column["type"], backend) for column in columns) for row in rows],
    )
    for column in columns:
        if column.get("serial") and backend == "postgresql":
            sequence = f"pg_get_serial_sequence('{quote(table)}', '{column['name']}')"
            connection.exec_driver_sql(f"select setval({sequence}, max({quote(column['name'])})) from {quote(table)}")


def _convert_value(text, column_type, backend):
    """Convert the recorded `text` to the value that the scheduler would have stored on `backend`."""
    if text is None:
        return None
    if backend != "postgresql":
        if column_type in ("uuid", "char(32)", "binary(16)") and re.fullmatch(r"\w{8}(-\w{4}){3}-\w{12}", text):
            return UUID(text).bytes if column_type == "binary(16)" else UUID(text).hex
        if column_type in ("boolean", "tinyint(1)") and text in ("true", "false"):
            return int(text == "true")
        if column_type.startswith(("timestamp", "datetime")):
            timestamp = datetime.fromisoformat(text)
            naive = timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
            return naive.isoformat(" ", "microseconds")
    return base64.b64decode(text) if re.search("bytea|blob|binary", column_type) else text
