"""Tests of the conversion of Azkaban's executions to runs."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dev.testing.azkaban import CATALOGS, AzkabanRowWriter, build_node, build_sla, encode_blob
from healthmon.model.runs import Origin, RunState, Task, TaskState
from healthmon.sources.azkaban import blobs, source
from healthmon.sources.polling import catalog as catalog_cache
from healthmon.utils.units import DAY, HOUR
from tests.support.polling import PollingHarness, poll_once

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC


def get_state_and_counts(run):
    return run.state, run.tasks_succeeded, run.tasks_failed, run.tasks_retried, run.tasks_blocked


def write_and_read_run(azkaban, status, end, nodes, **options):
    key = azkaban.write_execution(BASE_TIME, status, BASE_TIME, end, nodes, **options)
    return poll_once(azkaban.url, BASE_TIME + 2 * HOUR).get_run(key)


@pytest.mark.parametrize(
    ("server", "version"),
    [*(("mariadb", catalog) for catalog in CATALOGS), ("mysql8", CATALOGS[1]), ("postgres", CATALOGS[2])],
)
def test_every_version_and_server_yields_the_same_runs(request, server, version):
    url = request.getfixturevalue(server).create_database()
    with AzkabanRowWriter(url, version) as azkaban, PollingHarness(url) as poller:
        azkaban.write_flow()
        azkaban.write_schedule(BASE_TIME - 3 * DAY, "0 0 0 ? * * ")
        old = azkaban.write_execution(
            BASE_TIME - 2 * DAY + 9,
            "SUCCEEDED",
            BASE_TIME - 2 * DAY + 9,
            BASE_TIME - 2 * DAY + 99,
            [build_node("a", start=1)],
        )
        azkaban.write_execution(BASE_TIME + 20, "PREPARING", exec_id=2, flow_data=None)
        poller.poll_source(BASE_TIME + 25)
        assert (poller.get_run(2).state, poller.get_run(2).started) == (RunState.QUEUED, None)

        past_attempts = [(BASE_TIME + 31, BASE_TIME + 40)]
        load = [build_node("copy", "READY"), build_node("check", "READY", after=["copy"])]
        nodes = [
            build_node("pull", "QUEUED", past_attempts=past_attempts),
            build_node("load", "READY", after=["pull"], nodes=load),
        ]
        azkaban.write_execution(BASE_TIME + 20, "RUNNING", BASE_TIME + 30, None, nodes, exec_id=2)
        (run,) = poller.poll_source(BASE_TIME + 45)
        assert (run.state, run.tasks) == ("running", (Task("pull", TaskState.RUNNING, BASE_TIME + 31, attempts=2),))
        assert poller.poll_source(BASE_TIME + 48) == []

        nodes = [
            build_node("pull", "FAILED", BASE_TIME + 50, BASE_TIME + 60, past_attempts=past_attempts),
            build_node("load", "CANCELLED", BASE_TIME + 60, BASE_TIME + 60, after=["pull"], nodes=load),
        ]
        azkaban.write_execution(BASE_TIME + 20, "FAILED", BASE_TIME + 30, BASE_TIME + 61, nodes, exec_id=2)
        (run,) = poller.poll_source(BASE_TIME + 75)
        assert get_state_and_counts(run) == (RunState.FAILED, 0, 1, 1, 2)
        assert run.tasks == (Task("pull", TaskState.FAILED, BASE_TIME + 31, BASE_TIME + 60, attempts=2),)
        assert (run.submitted, run.started, run.ended, run.fire_time) == (
            BASE_TIME + 20,
            BASE_TIME + 30,
            BASE_TIME + 61,
            None,
        )

        manual = azkaban.write_execution(
            BASE_TIME + HOUR, "SUCCEEDED", BASE_TIME + HOUR, BASE_TIME + HOUR + 9, execution_source="adhoc"
        )
        poller.poll_source(BASE_TIME + HOUR + 10)
        assert [poller.get_run(key).origin for key in (old, 2, manual)] == ["scheduled", "scheduled", "manual"]
        assert get_state_and_counts(poller.get_run(old)) == (RunState.SUCCEEDED, 1, 0, 0, 0)
        assert poll_once(url, BASE_TIME + HOUR + 10).runs == poller.runs
        assert not poller.warnings


def test_a_failure_inside_an_embedded_flow_blocks_its_dependants_and_no_others(azkaban):
    inner = [
        build_node("a", start=BASE_TIME),
        build_node("b", "FAILED", BASE_TIME, BASE_TIME + 5, after=["a"]),
        build_node("c", "CANCELLED", after=["b"]),
    ]
    nodes = [
        build_node("load", "FAILED", BASE_TIME, BASE_TIME + 5, nodes=inner),
        build_node("off", "SKIPPED", after=["load"]),
        build_node("publish", "CANCELLED", after=["off"]),
        build_node("b", start=BASE_TIME, end=BASE_TIME + 6),
        build_node("unrelated", "CANCELLED", after=["b"]),
    ]
    run = write_and_read_run(azkaban, "FAILED", BASE_TIME + 6, nodes)
    assert get_state_and_counts(run) == (RunState.FAILED, 2, 1, 0, 2)
    assert [task.name for task in run.tasks if task.state is TaskState.FAILED] == ["load:b"]


@pytest.mark.parametrize(("status", "handled"), [("RUNNING", True), ("FAILED_FINISHING", False)])
def test_a_job_failure_in_an_open_run_is_unhandled_only_in_failed_finishing_status(azkaban, status, handled):
    run = write_and_read_run(
        azkaban,
        status,
        None,
        [build_node("a", "FAILED", BASE_TIME, BASE_TIME + 5), build_node("b", "RUNNING", BASE_TIME)],
    )
    assert (run.state, run.tasks[0].handled) == (RunState.RUNNING, handled)


def test_a_tolerated_job_failure_counts_as_failed_and_blocks_nothing(azkaban):
    nodes = [build_node("a", "FAILED_SUCCEEDED", BASE_TIME, BASE_TIME + 5), build_node("if", "CANCELLED", after=["a"])]
    run = write_and_read_run(azkaban, "SUCCEEDED", BASE_TIME + 5, nodes)
    assert (get_state_and_counts(run), run.tasks[0].handled) == ((RunState.SUCCEEDED, 0, 1, 0, 0), True)


@pytest.mark.parametrize(
    ("first_status", "options", "expected"),
    [
        ("FAILED", {"on_failure": "CANCEL_ALL"}, (RunState.FAILED, 0, 1, 0, 1)),
        ("KILLED", {"on_failure": "CANCEL_ALL"}, (RunState.KILLED, 0, 0, 0, 0)),
        ("FAILED", {}, (RunState.KILLED, 0, 1, 0, 0)),
        ("KILLED", {"slas": [build_sla("SlaCancelFlow", "60m")]}, (RunState.FAILED, 0, 2, 0, 2)),
        ("KILLED", {"slas": [build_sla("SlaKillJob", "60m", "a")]}, (RunState.FAILED, 0, 1, 0, 1)),
        (
            "KILLED",
            {"slas": [build_sla("SlaCancelFlow", "61m"), build_sla("SlaAlert", "1m")]},
            (RunState.KILLED, 0, 0, 0, 0),
        ),
    ],
)
def test_a_killed_run_failed_if_a_failure_or_an_sla_killed_it(azkaban, first_status, options, expected):
    nodes = [
        build_node("a", first_status, BASE_TIME, BASE_TIME + HOUR),
        build_node("b", "KILLED", BASE_TIME, BASE_TIME + HOUR),
    ]
    nodes += [build_node(f"after {name}", "CANCELLED", after=[name]) for name in "ab"]
    assert get_state_and_counts(write_and_read_run(azkaban, "KILLED", BASE_TIME + HOUR, nodes, **options)) == expected


OUTPUT_CONDITION = "${a:mode} == 'full'"


@pytest.mark.parametrize(
    ("upstream_status", "condition", "cancel_delay", "expected_state"),
    [
        ("SUCCEEDED", OUTPUT_CONDITION, 8, RunState.SUCCEEDED),
        ("SUCCEEDED", OUTPUT_CONDITION, 61, RunState.KILLED),
        ("SUCCEEDED", "all_failed", 0, RunState.SUCCEEDED),
        ("SKIPPED", "one_failed", 600, RunState.SUCCEEDED),
        ("SUCCEEDED", None, 0, RunState.KILLED),
        ("SUCCEEDED", "one_success", 0, RunState.KILLED),
        ("SUCCEEDED", "all_done", 0, RunState.KILLED),
        ("KILLED", "one_success", 0, RunState.KILLED),
        ("KILLED", OUTPUT_CONDITION, 0, RunState.KILLED),
        ("FAILED", "one_success", 0, RunState.FAILED),
        ("FAILED", "one_failed", 0, RunState.KILLED),
    ],
)
def test_killed_status_is_reinterpreted_only_if_false_conditions_explain_every_cancellation(
    azkaban, upstream_status, condition, cancel_delay, expected_state
):
    cancel_time = BASE_TIME + 5 + cancel_delay
    nodes = [
        build_node("a", upstream_status, BASE_TIME, BASE_TIME + 5),
        build_node("b", "CANCELLED", cancel_time, cancel_time, after=["a"], condition=condition),
        build_node("c", "CANCELLED", cancel_time, cancel_time, after=["b"]),
    ]
    assert write_and_read_run(azkaban, "KILLED", cancel_time, nodes).state is expected_state


def test_execution_killed_before_any_job_started_is_killed(azkaban):
    nodes = [build_node("a", "READY"), build_node("b", "READY", after=["a"], condition=OUTPUT_CONDITION)]
    assert write_and_read_run(azkaban, "KILLED", BASE_TIME + 5, nodes).state is RunState.KILLED


def test_handled_failure_neither_blocks_nor_triggers_cancel_all(azkaban):
    nodes = [
        build_node("a", "FAILED", BASE_TIME, BASE_TIME + 5),
        build_node("publish", "CANCELLED", BASE_TIME + 5, BASE_TIME + 5, after=["a"], condition="one_success"),
        build_node("fallback", "SUCCEEDED", BASE_TIME + 5, BASE_TIME + 9, after=["a"], condition="one_failed"),
    ]
    run = write_and_read_run(azkaban, "KILLED", BASE_TIME + 9, nodes, on_failure="CANCEL_ALL")
    assert (get_state_and_counts(run), run.tasks[0].handled) == ((RunState.SUCCEEDED, 1, 1, 0, 0), True)


def test_fallback_does_not_handle_a_failure_that_has_an_unconditional_successor(azkaban):
    nodes = [
        build_node("a", "FAILED", BASE_TIME, BASE_TIME + 5),
        build_node("publish", "CANCELLED", BASE_TIME + 5, BASE_TIME + 5, after=["a"]),
        build_node("fallback", "SUCCEEDED", BASE_TIME + 5, BASE_TIME + 9, after=["a"], condition="one_failed"),
        build_node(
            "optional", "CANCELLED", BASE_TIME + 9, BASE_TIME + 9, after=["fallback"], condition=OUTPUT_CONDITION
        ),
    ]
    run = write_and_read_run(azkaban, "FAILED", BASE_TIME + 9, nodes, on_failure="FINISH_ALL_POSSIBLE")
    assert (get_state_and_counts(run), run.tasks[0].handled) == ((RunState.FAILED, 1, 1, 0, 1), False)


def test_a_run_stays_open_after_an_sla_killed_one_of_its_jobs(azkaban, poller):
    killed, slas = build_node("a", "KILLED", BASE_TIME, BASE_TIME + 60), [build_sla("SlaKillJob", "1m", "a")]
    azkaban.write_execution(
        BASE_TIME, "KILLED", BASE_TIME, None, [killed, build_node("b", "RUNNING", BASE_TIME)], slas=slas
    )
    assert [run.state for run in poller.poll_source(BASE_TIME + 70)] == [RunState.RUNNING]
    azkaban.write_execution(
        BASE_TIME,
        "KILLED",
        BASE_TIME,
        BASE_TIME + 90,
        [killed, build_node("b", start=BASE_TIME, end=BASE_TIME + 90)],
        slas=slas,
        exec_id=1,
    )
    assert [(get_state_and_counts(run), run.ended) for run in poller.poll_source(BASE_TIME + 95)] == [
        ((RunState.FAILED, 1, 1, 0, 0), BASE_TIME + 90)
    ]


def test_the_running_jobs_of_a_run_whose_executor_was_lost_count_as_failed(azkaban):
    inner = [build_node("copy", "RUNNING", BASE_TIME), build_node("check", "READY", after=["copy"])]
    nodes = [
        build_node("load", "FAILED", BASE_TIME, BASE_TIME + HOUR, nodes=inner),
        build_node("next", "KILLING", BASE_TIME + HOUR, BASE_TIME + HOUR, after=["load"]),
    ]
    run = write_and_read_run(azkaban, "FAILED", BASE_TIME + HOUR, nodes)
    assert (get_state_and_counts(run), run.tasks[0].name) == ((RunState.FAILED, 0, 1, 0, 2), "load:copy")


def test_only_a_manual_run_with_disabled_jobs_is_partial(azkaban):
    nodes = [build_node("a", "SKIPPED"), build_node("b", start=BASE_TIME, end=BASE_TIME + 5)]
    for origin in ("adhoc", "schedule", "event"):
        azkaban.write_execution(BASE_TIME, "SUCCEEDED", BASE_TIME, BASE_TIME + 5, nodes, execution_source=origin)
    runs = sorted(poll_once(azkaban.url, BASE_TIME + 5 * DAY).runs.values(), key=lambda run: run.key)
    assert [(run.origin, run.partial) for run in runs] == [("manual", True), ("scheduled", False), ("triggered", False)]


def test_old_runs_have_the_same_counts_from_job_rows_and_from_blobs(azkaban):
    azkaban.write_execution(
        BASE_TIME,
        "SUCCEEDED",
        BASE_TIME,
        BASE_TIME + 9,
        [build_node("a", start=BASE_TIME), build_node("f", nodes=[build_node("a", start=BASE_TIME)])],
    )
    azkaban.write_execution(
        BASE_TIME,
        "SUCCEEDED",
        BASE_TIME,
        BASE_TIME + 9,
        [build_node("a", start=BASE_TIME + 5, past_attempts=[(BASE_TIME, BASE_TIME + 1)])],
    )
    job_row_poller = poll_once(azkaban.url, BASE_TIME + 5 * DAY)
    assert [get_state_and_counts(job_row_poller.get_run(key))[1:] for key in (1, 2)] == [(2, 0, 0, 0), (1, 0, 1, 0)]
    azkaban.execute("drop table execution_jobs")
    assert poll_once(azkaban.url, BASE_TIME + 5 * DAY).runs == job_row_poller.runs


@pytest.mark.parametrize("catalog", ["azkaban-3.80.1-mysql"])
class TestWithoutExecutionSourceColumn:
    @pytest.mark.parametrize(
        ("submissions", "origins"),
        [
            ([(40, "etl")], ["scheduled"]),
            ([(40, "ann")], ["manual"]),
            ([(40, "etl"), (600, "etl")], ["scheduled", "manual"]),
            ([(40, "ann"), (600, "etl")], ["manual", "scheduled"]),
            ([(3 * HOUR, "etl")], ["manual"]),
            ([(-DAY + 40, "etl")], ["manual"]),
        ],
    )
    def test_the_owners_first_run_soon_after_a_fire_time_is_scheduled(self, azkaban, submissions, origins):
        azkaban.write_schedule(BASE_TIME - HOUR, "0 0 0 ? * *")
        keys = [azkaban.write_execution(BASE_TIME + delay, "RUNNING", submit_user=user) for delay, user in submissions]
        poller = poll_once(azkaban.url, BASE_TIME + 4 * HOUR)
        assert [poller.get_run(key).origin for key in keys] == origins

    def test_a_very_late_run_is_scheduled_if_it_matches_the_trigger_modify_time(self, azkaban):
        azkaban.write_schedule(BASE_TIME - HOUR, "0 0 0 ? * *", lastModifyTime=str((BASE_TIME + 7201) * 1000))
        azkaban.write_execution(BASE_TIME + 7200, "RUNNING")
        assert poll_once(azkaban.url, BASE_TIME + 3 * HOUR).get_run(1).origin is Origin.SCHEDULED

    def test_the_first_run_of_a_new_schedule_stays_scheduled_after_the_trigger_is_deleted(
        self, azkaban, poller, monkeypatch
    ):
        monkeypatch.setattr(catalog_cache, "compute_catalog_interval", lambda workflow_count: 60)
        poller.poll_source(BASE_TIME - 20)
        azkaban.write_schedule(BASE_TIME - 10, "0 0 0 ? * *")
        azkaban.write_execution(BASE_TIME + 5, "RUNNING")
        poller.poll_source(BASE_TIME + 10)
        azkaban.delete_rows("triggers")
        azkaban.write_execution(BASE_TIME + 5, "FAILED", BASE_TIME + 5, BASE_TIME + 99, exec_id=1)
        assert [(run.state, run.origin) for run in poller.poll_source(BASE_TIME + 100)] == [("failed", "scheduled")]


def test_history_loads_open_runs_first_and_then_newest_first(azkaban, poller, monkeypatch):
    monkeypatch.setattr(source.AzkabanReader, "page_size", 4)
    stuck_id = azkaban.write_execution(BASE_TIME - 90 * DAY, "RUNNING", BASE_TIME - 90 * DAY)
    azkaban.write_execution(BASE_TIME - 60 * DAY, "FAILED", BASE_TIME - 60 * DAY, BASE_TIME - 60 * DAY)
    retained_ids = [
        azkaban.write_execution(BASE_TIME - 9 * DAY, "SUCCEEDED", BASE_TIME - 9 * DAY, BASE_TIME - (index // 3) * DAY)
        for index in range(10)
    ]
    assert {int(run.key) for run in poller.poll_source(BASE_TIME)} == {stuck_id, *retained_ids}
    assert poller.get_run(stuck_id) in poller.batches[0].runs
    assert [batch.loaded_since for batch in poller.batches] == [BASE_TIME - DAY, BASE_TIME - 2 * DAY, None]


def test_late_commits_deletes_and_restores_are_detected(azkaban, poller):
    azkaban.write_execution(BASE_TIME - 9, "FAILED", BASE_TIME - 9, BASE_TIME - 1)
    poller.poll_source(BASE_TIME)
    azkaban.write_execution(BASE_TIME + 2, "RUNNING", exec_id=3)
    poller.poll_source(BASE_TIME + 5)
    azkaban.write_execution(BASE_TIME + 1, "FAILED", BASE_TIME + 1, BASE_TIME + 6, exec_id=2)
    assert "2" in {run.key for run in poller.poll_source(BASE_TIME + 20)}
    azkaban.execute("delete from execution_flows where exec_id > 1")
    azkaban.write_execution(BASE_TIME + HOUR, "FAILED", BASE_TIME + HOUR, BASE_TIME + HOUR, exec_id=2)
    assert [run.submitted for run in poller.poll_source(BASE_TIME + HOUR + 5)] == [BASE_TIME + HOUR]
    assert poller.batches[0].vanished == (("7/nightly", "3"),)


def build_nested_flow(depth):
    return ('{"nodes":[' + '{"id":"f","nodes":[' * depth + "]}" * (depth + 1)).encode()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (gzip.compress(b" " * (2**20 + 1)), "decompressed size exceeds the limit of 1 MB"),
        (b"x" * (2**20 + 1), "expected from 1 byte to 1 MB"),
        (gzip.compress(build_nested_flow(33)), "embedded more than 32 levels deep"),
        (gzip.compress(build_nested_flow(20_000)), "nested too deeply"),
        (encode_blob({"nodes": []})[:-9], "is truncated"),
        (encode_blob({"nodes": "hunter2"}), "Expected `array`"),
    ],
    ids=["bomb", "huge", "deep", "very deep", "cut", "wrong type"],
)
def test_an_unreadable_blob_omits_only_the_jobs_of_its_execution(azkaban, monkeypatch, data, reason):
    monkeypatch.setattr(blobs, "MAX_BLOB_BYTES", 2**20)
    azkaban.write_execution(BASE_TIME, "FAILED", BASE_TIME, BASE_TIME + 5, flow_data=data)
    uncompressed_blob = json.dumps({"nodes": [build_node("a", "FAILED")]}).encode()
    azkaban.write_execution(BASE_TIME, "FAILED", BASE_TIME, BASE_TIME + 5, flow_data=uncompressed_blob, enc_type=1)
    poller = poll_once(azkaban.url, BASE_TIME + 10)
    assert [get_state_and_counts(poller.get_run(key))[:3] for key in (1, 2)] == [("failed", 0, 0), ("failed", 0, 1)]
    (warning,) = poller.warnings
    assert "execution 1" in warning and reason in warning and "hunter2" not in warning


def test_arbitrary_blobs_never_crash_a_read(azkaban):
    invalid_values = st.none() | st.integers() | st.text(max_size=5) | st.lists(st.none(), max_size=1)
    name, time = st.sampled_from(["a", "b", "a:b"]), st.integers(-2, 2**70) | st.none()
    status = st.sampled_from(["FAILED", "KILLED", "RUNNING", "CANCELLED", "SUCCEEDED", "?"])
    fields = {"status": status, "attempt": st.integers(-1, 2), "startTime": time, "inNodes": st.lists(name, max_size=2)}
    fields |= {
        "endTime": time,
        "condition": invalid_values | st.just(OUTPUT_CONDITION),
        "conditionOnJobStatus": invalid_values,
    }
    nodes = st.recursive(
        st.just([]),
        lambda inner: st.lists(st.fixed_dictionaries({"id": name}, optional=fields | {"nodes": inner}), max_size=3),
        max_leaves=6,
    )
    slas = st.builds(
        lambda *fields: [build_sla("SlaKillJob", *fields)], invalid_values | st.just("0m"), name | invalid_values
    )
    data = st.binary(max_size=20) | st.fixed_dictionaries({"nodes": nodes | invalid_values, "slaOptions": slas}).map(
        encode_blob
    )

    @settings(max_examples=60)
    @given(data, st.sampled_from([None, 30, 50, 60, 70, 99]), st.none() | st.text(max_size=8), st.text(max_size=4))
    def assert_read_succeeds(data, status, cron, zone):
        azkaban.write_execution(
            BASE_TIME, status, BASE_TIME, BASE_TIME + 5, exec_id=1, flow_data=data, execution_source=None
        )
        azkaban.write_schedule(BASE_TIME - DAY, cron, period=zone, zone=zone)
        azkaban.update_rows("project_flows", {"flow_id": "nightly"}, json=data)
        azkaban.delete_rows("triggers", trigger_id=2)
        row = {"trigger_id": 2, "trigger_source": "SimpleTimeTrigger", "modify_time": 1, "enc_type": 2, "data": data}
        azkaban.insert_rows("triggers", row)
        poller = poll_once(azkaban.url, BASE_TIME + 10)
        assert list(poller.runs) == [("7/nightly", "1")]
        assert list(poller.workflows) == ["7/nightly"]

    assert_read_succeeds()


@pytest.mark.parametrize(("other_branch_status", "expected_partial"), [("SUCCEEDED", False), ("CANCELLED", True)])
def test_run_in_which_conditions_select_no_branch_is_partial(azkaban, other_branch_status, expected_partial):
    nodes = [
        build_node("check", "SUCCEEDED", BASE_TIME, BASE_TIME + 5),
        build_node("load", "CANCELLED", BASE_TIME + 5, BASE_TIME + 5, after=["check"], condition=OUTPUT_CONDITION),
        build_node(
            "merge", other_branch_status, BASE_TIME + 5, BASE_TIME + 5, after=["check"], condition=OUTPUT_CONDITION
        ),
    ]
    run = write_and_read_run(azkaban, "KILLED", BASE_TIME + 5, nodes)
    assert (run.state, run.partial) == (RunState.SUCCEEDED, expected_partial)
