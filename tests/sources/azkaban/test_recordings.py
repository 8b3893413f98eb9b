"""Tests on rows that real Azkaban installations wrote."""

import pytest
import sqlalchemy as sa

from healthmon.model.runs import Origin, RunState
from healthmon.model.workflows import WorkflowState
from healthmon.sources.azkaban.blobs import decode_blob
from healthmon.sources.azkaban.flows import ExecutionGraph, FlowData
from tests.support.polling import poll_once
from tests.support.recordings import load_recording, read_expected_results


def test_the_single_recorded_run_matches_the_expected_results(mariadb):
    url, expected_results = mariadb.create_database(), read_expected_results("azkaban-one-run")
    load_recording(url, "azkaban-one-run")
    poller = poll_once(url, 1552980000)
    (run,), (flow,), (expected,) = (
        poller.runs.values(),
        poller.workflows.values(),
        expected_results["flows_by_status"]["rows"],
    )
    assert (flow.project, flow.name, flow.state) == (expected["project"], expected["flow_id"], WorkflowState.ACTIVE)
    assert (run.workflow, run.state, run.origin) == (flow.key, RunState.SUCCEEDED, Origin.MANUAL)
    assert run.started - run.submitted == pytest.approx(expected["queued_ms"] / 1000, abs=1e-4)
    assert run.ended - run.started == pytest.approx(expected["ran_ms"] / 1000, abs=1e-4)
    assert [task.name for task in run.tasks] == [job["job_id"] for job in expected_results["jobs_by_status"]["rows"]]
    assert not poller.warnings


def test_azkabans_own_sample_of_embedded_flows_is_one_open_run_with_all_its_jobs(mariadb):
    url, expected_results = mariadb.create_database(), read_expected_results("azkaban-embedded-fixture")
    load_recording(url, "azkaban-embedded-fixture")
    poller = poll_once(url, 1549340000)
    assert [(run.workflow, run.state) for run in poller.runs.values()] == [("11/jobe", RunState.RUNNING)]
    assert not poller.warnings
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        graph = ExecutionGraph(
            decode_blob(*connection.exec_driver_sql("select flow_data, enc_type from execution_flows").one(), FlowData)
        )
    names = {task.name for task in graph.build_tasks(RunState.RUNNING, is_failure_final=False, timed_out_jobs=set())}
    assert names == {node["path"] for node in expected_results["nodes"]["rows"] if node["type"] != "flow"}
