"""The counts that `healthmon report` must show, computed from the driver's record."""

from collections import Counter

GRACE_SECONDS = 120


def count_runs(expected_results, flow):
    outcomes = Counter(execution["expected"]["outcome"] for execution in _select_executions(expected_results, flow))
    return {outcome: outcomes[outcome] for outcome in ("succeeded", "failed", "killed", "open")}


def count_tasks(expected_results, flow):
    counts = dict.fromkeys(("succeeded", "failed", "retried", "blocked"), 0)
    for execution in _select_executions(expected_results, flow):
        expected, jobs = execution["expected"], execution["jobs"].values()
        if expected["outcome"] != "open":
            statuses = Counter(job["status"] for job in jobs)
            counts["succeeded"] += statuses["SUCCEEDED"]
            counts["failed"] += statuses["FAILED"] + statuses["FAILED_SUCCEEDED"] + len(expected["timed_out_jobs"])
            counts["retried"] += sum(job["attempts"] > 1 for job in jobs)
            counts["blocked"] += len(expected["blocked_jobs"])
    return counts


def count_fire_times(expected_results, flow):
    delays = [
        execution["start_time"] - expected_results["fire_time"]
        for execution in _select_executions(expected_results, flow)
        if execution["expected"]["origin"] == "scheduled"
    ]
    late_count = sum(delay > GRACE_SECONDS for delay in delays)
    return {"due": len(delays), "on_time": len(delays) - late_count, "late": late_count, "missed": 0, "unknown": 0}


def _select_executions(expected_results, flow):
    return [execution for execution in expected_results["executions"] if execution["flow"] == flow]
