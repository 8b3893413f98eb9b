"""Saves the admin's tables as a recording, without its users, secrets or address."""

import re
from datetime import UTC, datetime

from dev.testing.servers import HOST, execute_sql
from tests.live.recorder import get_output_directory, write_recording

TABLES = ("xxl_job_group", "xxl_job_info", "xxl_job_log", "xxl_job_log_report", "xxl_job_registry")
SECRET_COLUMNS = (
    *("xxl_job_group.access_token", "xxl_job_log.executor_param"),
    *("xxl_job_info.executor_param", "xxl_job_info.glue_source"),
)


def save_recording(installation, version, expected_results, temporary_directory):
    messages = execute_sql(
        installation.database_url, "select trigger_msg from xxl_job_log where trigger_msg is not null"
    )
    # The second line of trigger_msg is the address of the admin's host.
    admin_addresses = {re.match(".*?<br>.*?：(.*?)<br>", message)[1] for (message,) in messages}
    manifest = {
        "description": f"The live scenario on XXL-JOB {version} and MariaDB, recorded while two runs were open.",
        "timezone": installation.timezone,
        "schedule_timezone": installation.schedule_timezone,
        "recorded_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "scrubbed": "The admin's address is replaced. Job parameters, GLUE sources and access tokens are NULL.",
    }
    write_recording(
        installation.database_url,
        get_output_directory(f"xxljob-{version}-mysql", temporary_directory),
        TABLES,
        manifest=manifest,
        expected_results=expected_results,
        replacements={f"：{address}<br>": f"：{HOST}<br>" for address in admin_addresses},
        null_columns=SECRET_COLUMNS,
    )
