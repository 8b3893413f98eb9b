"""Execution of the grant scripts in deploy/grants."""

import re
from pathlib import Path

from dev.testing.servers import execute_sql

_GRANTS_DIRECTORY = Path(__file__).parents[2] / "deploy" / "grants"


def run_grant_script(url, script_name, user="healthmon"):
    """Run deploy/grants/`script_name`.sql in the database at `url` for `user`, which must exist."""
    script = re.sub("--.*", "", (_GRANTS_DIRECTORY / f"{script_name}.sql").read_text()).strip()
    script = script.replace("healthmon", user)
    is_postgres = script_name.endswith("postgresql")
    statements = [script] if is_postgres else filter(None, re.split(";$", script, flags=re.MULTILINE))
    if generated_grants := execute_sql(url, *statements):  # some MySQL scripts only print their grants
        execute_sql(url, *(grant for (grant,) in generated_grants))
