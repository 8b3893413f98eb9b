"""Save the tables that healthmon reads as a recording, without job properties or the executor's host name."""

from datetime import UTC, datetime

from dev.testing.servers import HOST, execute_sql
from tests.live.recorder import get_output_directory, write_recording

TABLES = ("execution_flows", "execution_jobs", "executors", "project_flows", "projects", "triggers")
NULL_COLUMNS = (
    *("execution_jobs.input_params", "execution_jobs.output_params", "execution_jobs.attachments"),
    "projects.settings_blob",
)


def save_recording(installation, expected_results, temporary_directory):
    manifest = {
        "description": f"The live scenario on the solo server of Azkaban {installation.version} and MariaDB, "
        "recorded while three executions were open.",
        "recorded_at": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "scrubbed": "The executor's host name is replaced. Job properties and project settings are NULL.",
    }
    executor_hosts = execute_sql(installation.database_url, "select host from executors")
    write_recording(
        installation.database_url,
        get_output_directory(f"azkaban-{installation.version}-mysql", temporary_directory),
        TABLES,
        manifest=manifest,
        expected_results=expected_results,
        replacements={host: HOST for (host,) in executor_hosts},
        null_columns=NULL_COLUMNS,
    )
