"""The stages of the scenario, in order. Each ends with an observation and a recording."""

STAGE_DESCRIPTIONS = {
    "failed": "After the first fire time: the chain has failed, and several runs are open.",
    "repaired": "After the reruns, the backfill and the partial start.",
    "worker-down": "The only worker was killed during a task.",
    "master-down": "The only master was killed during a run.",
    "final": "Both servers are back. A task runs, a dependent task waits, a retry is pending, and a run is paused.",
}
RECORDED_DIALECTS = {"3.1.1": "mysql", "3.2.2": "postgresql", "3.4.3": "postgresql"}


def get_recording_name(stage, release, dialect):
    return f"{stage}/dolphinscheduler-{release}-{dialect}"
