"""Save a live scheduler's tables as a recording, in the format that tests/support/recordings.py loads."""

import base64
import fnmatch
import gzip
import json
import os
import re
import shutil
from pathlib import Path

import sqlalchemy as sa

from tests.support.recordings import DATA_DIRECTORY

COLUMN_QUERIES = {
    "postgresql": """
        select attname, format_type(atttypid, atttypmod), not attnotnull,
               pg_get_expr(adbin, adrelid), attidentity <> ''
        from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
        where attrelid = cast(quote_ident(:table) as regclass) and attnum > 0 and not attisdropped
        order by attnum""",
    "mysql": """
        select column_name, column_type, is_nullable = 'YES', column_default, extra like '%auto_increment%'
        from information_schema.columns
        where table_schema = database() and table_name = :table order by ordinal_position""",
}
GZIP_MAGIC = b"\x1f\x8b"


def get_output_directory(name, temporary_directory):
    """Return the directory for the recording `name`: the committed one if HEALTHMON_RECORD=1, else a temporary one."""
    return (DATA_DIRECTORY / "recordings" if os.environ.get("HEALTHMON_RECORD") == "1" else temporary_directory) / name


def write_recording(
    url, output_directory, table_patterns, *, manifest, expected_results, replacements=None, null_columns=()
):
    """Replace `output_directory` with one consistent snapshot of the tables that match `table_patterns`.

    `replacements` maps each host name or path to its substitute. It applies to all text, to gzipped blobs and to
    `expected_results`. `null_columns` lists "table.column" names, such as password hashes, that are recorded as NULL.
    """
    output_directory = Path(output_directory)
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)

    def replace_names(content):
        for original, substitute in (replacements or {}).items():
            content = content.replace(str(original).encode(), substitute.encode())
        return content

    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="REPEATABLE READ")
    with engine.begin() as connection:
        connection.exec_driver_sql("set time zone 'UTC'" if engine.name == "postgresql" else "set time_zone = '+00:00'")
        tables = {
            table: _describe_table(connection, table)
            for table in sorted(sa.inspect(connection).get_table_names())
            if any(fnmatch.fnmatch(table.lower(), pattern) for pattern in table_patterns)
        }
        for table, description in tables.items():
            rows = _read_rows(connection, table, description["columns"], null_columns, replace_names)
            if content := "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode():
                (output_directory / f"{table}.jsonl.gz").write_bytes(gzip.compress(content, mtime=0))

    catalog_name = f"{output_directory.name}.json"
    documents = {
        catalog_name: {"dialect": engine.name, "tables": tables},
        "manifest.json": {"schema": catalog_name, **manifest},
        "truth.json": expected_results,
    }
    for file_name, document in documents.items():
        (output_directory / file_name).write_bytes(replace_names(_format_json(document).encode()))


def _format_json(document):
    """Return indented JSON in which each innermost array or object takes one line."""
    text = json.dumps(document, indent=1, ensure_ascii=False)
    return re.sub(r"[\[{]\n(?:.*[^\[{\n]\n)+? *[\]}]", lambda match: re.sub(r"\n *", " ", match[0]), text) + "\n"


def _describe_table(connection, table):
    columns = []
    query = sa.text(COLUMN_QUERIES[connection.dialect.name])
    for name, column_type, is_nullable, default, is_identity in connection.execute(query, {"table": table}):
        column = {"name": name, "type": column_type, "nullable": bool(is_nullable)}
        if is_identity or "nextval(" in (default or ""):
            column["serial"] = True
        elif default not in (None, "NULL"):
            column["default"] = default
        columns.append(column)
    inspector = sa.inspect(connection)
    return {
        "columns": columns,
        "primary_key": inspector.get_pk_constraint(table)["constrained_columns"],
        "indexes": [
            {"name": index["name"], "columns": index["column_names"], "unique": bool(index["unique"])}
            for index in inspector.get_indexes(table)
        ],
    }


def _read_rows(connection, table, columns, null_columns, replace_names):
    """Return the rows of `table`, with each value as the server prints it and binary values in base64."""
    quote = connection.dialect.identifier_preparer.quote_identifier
    text_type = "text" if connection.dialect.name == "postgresql" else "char"

    def build_expression(column):
        if f"{table}.{column['name']}" in null_columns:
            return "null"
        is_binary = re.search("bytea|blob|binary", column["type"])
        return quote(column["name"]) if is_binary else f"cast({quote(column['name'])} as {text_type})"

    def encode_value(value):
        if value is None:
            return None
        if isinstance(value, str):
            return replace_names(value.encode()).decode()
        if value.startswith(GZIP_MAGIC):
            value = gzip.compress(replace_names(gzip.decompress(value)), mtime=0)
        return base64.b64encode(value).decode()

    rows = connection.exec_driver_sql(f"select {', '.join(map(build_expression, columns))} from {quote(table)}")
    return [{column["name"]: encode_value(value) for column, value in zip(columns, row, strict=True)} for row in rows]
