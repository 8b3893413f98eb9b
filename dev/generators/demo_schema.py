"""The generator of the SQLite schema that `healthmon demo` installs. Run `python -m dev.generators.demo_schema`."""

from sqlalchemy.dialects import sqlite

from dev.simulator.simulation import DEFAULT_SCHEMA
from dev.testing.catalogs import build_create_statements, read_catalog
from healthmon.demo.database import SCHEMA_PATH


def render_schema() -> str:
    statements = [
        f"{statement};\n"
        for table, spec in read_catalog(DEFAULT_SCHEMA)["tables"].items()
        for statement in build_create_statements(sqlite.dialect(), table, spec)
    ]
    return f"-- Generated from {DEFAULT_SCHEMA} by dev/generators/demo_schema.py.\n{''.join(statements)}"


if __name__ == "__main__":
    SCHEMA_PATH.write_text(render_schema())
