"""Builders of rows in XXL-JOB's format.

Timestamps are in seconds since the epoch.
"""

from datetime import datetime

from dev.testing.rows import SchedulerRowWriter
from healthmon.utils.timezones import parse_zone

CATALOGS = ("xxljob-2.2.0-mysql", "xxljob-2.4.2-mysql", "xxljob-3.4.2-mysql")

_LABEL_KEYS = ("label", "cron", "manual", "retry", "parent", "misfire")
TRIGGER_LABELS = {
    language: dict(zip(_LABEL_KEYS, labels, strict=True))
    for language, labels in {
        "zh_CN": ("任务触发类型", "Cron触发", "手动触发", "失败重试触发", "父任务触发", "调度过期补偿"),
        "zh_TC": ("任務觸發類型", "Cron觸發", "手動觸發", "失敗重試觸發", "父任務觸發", "調度過期補償"),
        "en": (
            *("Job trigger type", "Cron trigger", "Manual trigger", "Fail retry trigger"),
            *("Parent job trigger", "Misfire compensation trigger"),
        ),
    }.items()
}

# What follows the fixed lines of trigger_msg when a dispatch fails.
NO_EXECUTOR = "调度失败：执行器地址为空"
READ_TIMED_OUT = "code：500<br>msg：xxl-job remoting error(Read timed out), for url : http://192.0.2.1:9999/run"
DISCARD_LATER = "code：500<br>msg：block strategy effect：Discard Later"


class XxlJobRowWriter(SchedulerRowWriter):
    """A row writer for an installation with one executor group, `etl`."""

    def __init__(self, url, catalog="xxljob-2.4.2-mysql", zone="Asia/Shanghai", language="zh_CN"):
        super().__init__(url, catalog)
        self._zone, self._labels = parse_zone(zone), TRIGGER_LABELS[language]
        self._last_id = 0
        self.insert_rows("xxl_job_group", {"id": 1, "app_name": "etl", "title": "ETL", "address_type": 0})

    def to_stored_time(self, timestamp):
        if timestamp is None:
            return None
        local = datetime.fromtimestamp(int(timestamp), self._zone).replace(tzinfo=None)
        return local.isoformat(" ") if self.engine.name == "sqlite" else local

    def insert_job(self, job_id, name=None, cron="0 0 * * * ?", *, edited=None, last_fire=0, next_fire=0, **columns):
        row = {
            "id": job_id,
            "job_group": 1,
            "job_desc": name or f"job {job_id}",
            "author": "ops",
            "update_time": self.to_stored_time(edited),
            "job_cron": cron,
            "schedule_type": "CRON",
            "schedule_conf": cron,
            "executor_handler": "load",
            "glue_type": "BEAN",
            "trigger_status": 1,
            "trigger_last_time": int(last_fire * 1000),
            "trigger_next_time": int(next_fire * 1000),
        }
        self.insert_rows("xxl_job_info", row | columns)

    def expire_schedule(self, job_id):
        """Stop the job as the admin does when its cron has no further fire time, which leaves update_time unchanged."""
        self.update_rows("xxl_job_info", {"id": job_id}, trigger_status=0, trigger_last_time=0, trigger_next_time=0)

    def build_log_row(
        self,
        job_id,
        timestamp,
        code=200,
        *,
        duration=1,
        kind="cron",
        retries=0,
        shard=None,
        dispatch_error=None,
        **columns,
    ):
        """Build an `xxl_job_log` row for `insert`. `code` 0 means no result; `dispatch_error` fails the dispatch."""
        self._last_id = columns.get("id", self._last_id + 1)
        code = 0 if dispatch_error else code
        message = f"{self._labels['label']}：{self._labels[kind]}"
        message += f"<br>调度机器：192.0.2.1<br><br>{dispatch_error or 'code：200'}"
        if retries and code != 200 and (code or dispatch_error):
            message += f"<br><br><span> >>>>>>>>>>>{self._labels['retry']}<<<<<<<<<<< </span><br>"
        row = {
            "id": self._last_id,
            "job_group": 1,
            "job_id": job_id,
            "executor_sharding_param": shard,
            "executor_fail_retry_count": retries,
            "trigger_time": self.to_stored_time(timestamp),
            "trigger_code": 500 if dispatch_error else 200,
            "trigger_msg": message,
            "handle_time": self.to_stored_time(timestamp + duration if code else None),
            "handle_code": code,
            "handle_msg": None,
        }
        return row | columns

    def insert_log_row(self, *arguments, **options):
        """Insert the row that `build_log_row` returns, and return its id."""
        row = self.build_log_row(*arguments, **options)
        self.insert_rows("xxl_job_log", row)
        return row["id"]

    def write_result(self, log_id, timestamp, code=200, message=None):
        self.update_rows(
            "xxl_job_log",
            {"id": log_id},
            handle_time=self.to_stored_time(timestamp),
            handle_code=code,
            handle_msg=message,
        )

    def write_admin_heartbeat(self, timestamp):
        self.update_rows("xxl_job_group", {"address_type": 0}, update_time=self.to_stored_time(timestamp))

    def write_executor_heartbeat(self, address, timestamp, application="etl"):
        self.delete_rows("xxl_job_registry", registry_value=address)
        row = {"registry_group": "EXECUTOR", "registry_key": application, "registry_value": address}
        self.insert_rows("xxl_job_registry", row | {"update_time": self.to_stored_time(timestamp)})

    def insert_report_day(self, midnight):
        self.insert_rows("xxl_job_log_report", {"trigger_day": self.to_stored_time(midnight)})
