"""Tests of the rows that the simulator writes into DolphinScheduler's tables."""

import json
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from itertools import count
from random import Random
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from dev.generators.demo_schema import render_schema
from dev.simulator.dolphinscheduler.versions import VERSIONS, get_legacy_name
from dev.simulator.faults import OutageFault
from dev.simulator.oracle import compute_expected_report
from dev.simulator.simulation import Simulation
from dev.simulator.timeline import TracedTimeline
from dev.testing.catalogs import get_catalog_path
from healthmon.demo.database import SCHEMA_PATH, DemoDatabase
from healthmon.demo.faults import (
    DroppedFireFault,
    FailureFault,
    HangFault,
    LateStartFault,
    ManualRunRequest,
    ManualStopFault,
    Remediation,
    RetryFault,
    SimulationScenario,
    StartMode,
)
from healthmon.demo.random_faults import generate_random_faults
from healthmon.demo.scenarios import build_demo_scenario
from healthmon.demo.warehouse import generate_warehouse_fleet
from tests.demo.small_fleet import DAY, FIRE_TIME, FLEET, HOUR, START, build_small_scenario

MULTI_FAULT_SCENARIO = build_small_scenario(
    FailureFault("ods", FIRE_TIME - 5 * DAY, "load", Remediation(600, StartMode.RECOVER)),
    FailureFault("quality", FIRE_TIME - 4 * DAY, remediation=Remediation(DAY + HOUR)),
    FailureFault("quality", FIRE_TIME - 3 * DAY, remediation=Remediation(600, StartMode.RECOVER)),
    HangFault("quality", FIRE_TIME - 2 * DAY, remediation=Remediation(HOUR)),
    LateStartFault("ods", FIRE_TIME - DAY, 900),
    OutageFault(FIRE_TIME + 100, FIRE_TIME + HOUR, Remediation(60)),
    ManualStopFault("logs", FIRE_TIME - 1800),
    DroppedFireFault("logs", FIRE_TIME + 9000, Remediation(60)),
    ManualRunRequest("dwd", FIRE_TIME + 4 * HOUR, is_dry_run=True),
)


@contextmanager
def open_connection(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        yield connection


def dump_tables(url):
    with open_connection(url) as connection:
        quote = connection.dialect.identifier_preparer.quote
        return {
            get_legacy_name(table): [
                {get_legacy_name(column): value for column, value in row.items()}
                for row in connection.exec_driver_sql(f"SELECT * FROM {quote(table)} ORDER BY 1, 2").mappings()
            ]
            for table in sa.inspect(connection).get_table_names()
        }


def format_local_time(timestamp):
    return f"{datetime.fromtimestamp(timestamp, ZoneInfo(FLEET.zone)):%F %T}"


@pytest.fixture
def installer(tmp_path):
    database_ids = count()
    with ExitStack() as stack:

        def install_simulation(scenario, version, dialect="postgresql", url=None):
            url = url or f"sqlite:///{tmp_path}/{next(database_ids)}.db"
            return stack.enter_context(Simulation(scenario)).install_database(
                url, get_catalog_path(f"dolphinscheduler-{version}-{dialect}")
            ), url

        yield install_simulation


@pytest.fixture
def snapshot_factory(installer):
    """Return a function that returns the tables, the last `ods` run and its task rows at FIRE_TIME plus an offset."""

    def build_snapshot(version, offset_seconds, *faults):
        simulation, url = installer(build_small_scenario(*faults), version)
        simulation.advance_to(FIRE_TIME + offset_seconds)
        tables = dump_tables(url)
        runs = [
            run_row
            for run_row in tables["t_ds_process_instance"]
            if str(run_row["process_definition_code"]) == simulation.get_workflow_key("ods")
        ]
        tasks = [row for row in tables["t_ds_task_instance"] if row["process_instance_id"] == runs[-1]["id"]]
        return tables, runs[-1], tasks

    return build_snapshot


@pytest.mark.parametrize("version", VERSIONS)
def test_incremental_advances_and_attach_write_the_same_rows_as_one_advance(installer, version):
    incremental, incremental_url = installer(MULTI_FAULT_SCENARIO, version, "mysql")
    rng = Random(1)
    for fire_time in range(FIRE_TIME - 5 * DAY, FIRE_TIME + 1, DAY):
        stop_time = fire_time + rng.randrange(200, 1500)
        for timestamp in range(fire_time - 15, stop_time, 15):
            incremental.advance_to(timestamp)
        if fire_time == FIRE_TIME - 4 * DAY:
            incremental.close()
            incremental = Simulation(MULTI_FAULT_SCENARIO).attach_database(
                incremental_url, f"dolphinscheduler-{version}-mysql"
            )
    with incremental:
        for timestamp in (stop_time, FIRE_TIME + 5 * HOUR):
            single_step, single_step_url = installer(MULTI_FAULT_SCENARIO, version, "mysql")
            single_step.advance_to(timestamp)
            incremental.advance_to(timestamp)
            assert dump_tables(incremental_url) == dump_tables(single_step_url)


@pytest.mark.parametrize(("server", "dialect"), [("postgres", "postgresql"), ("mariadb", "mysql")])
@pytest.mark.parametrize("version", VERSIONS)
def test_database_server_receives_the_same_rows_as_sqlite(request, installer, server, dialect, version):
    dumps = []
    for target in (request.getfixturevalue(server).create_database(), None):
        simulation, url = installer(MULTI_FAULT_SCENARIO, version, dialect, target)
        for timestamp in (FIRE_TIME - DAY + 30, FIRE_TIME + 50, FIRE_TIME + 500, FIRE_TIME + 5 * HOUR):
            simulation.advance_to(timestamp)
        tables = dump_tables(url)
        names = ("t_ds_process_instance", "t_ds_task_instance", "qrtz_triggers", "t_ds_command")
        dumps.append(
            [[{column: str(value) for column, value in row.items()} for row in tables[name]] for name in names]
        )
    assert dumps[0] == dumps[1]


@pytest.mark.parametrize("version", VERSIONS)
def test_row_counts_match_the_oracle_and_ids_are_in_submission_order(installer, version):
    fleet, timestamp = generate_warehouse_fleet(40, seed=2), START + 5 * DAY + 2 * HOUR
    simulation, url = installer(
        SimulationScenario(fleet, START, generate_random_faults(fleet, START, timestamp, 2, rate=0.5)), version
    )
    simulation.advance_to(timestamp)
    tables = dump_tables(url)
    runs = [row for row in tables["t_ds_process_instance"] if not row["dry_run"]]
    for name, indicators in compute_expected_report(simulation.timeline, timestamp).items():
        states = [
            row["state"] for row in runs if str(row["process_definition_code"]) == simulation.get_workflow_key(name)
        ]
        counts = [states.count(7), states.count(6), states.count(5), states.count(0) + states.count(1)]
        assert counts == [indicators["runs"][key] for key in ("succeeded", "failed", "killed", "open")]
        finished_run_ids = {
            run_row["id"]
            for run_row in runs
            if str(run_row["process_definition_code"]) == simulation.get_workflow_key(name) and run_row["state"] > 1
        }
        tasks = [
            row
            for row in tables["t_ds_task_instance"]
            if row["process_instance_id"] in finished_run_ids and row["flag"]
        ]
        assert sum(row["state"] == 7 for row in tasks) == indicators["tasks"]["succeeded"]
        assert (
            sum(row["state"] == 6 and row["task_type"] != "DEPENDENT" for row in tasks) == indicators["tasks"]["failed"]
        )
    assert {row["state"] for row in runs} >= {1, 6, 7}
    submit_times = [row["submit_time"] for row in tables["t_ds_task_instance"] if row["task_type"] != "SUB_PROCESS"]
    assert version == "2.0.9" or submit_times == sorted(submit_times)
    current_tasks = [
        (row["process_instance_id"], row["task_code"]) for row in tables["t_ds_task_instance"] if row["flag"]
    ]
    assert len(current_tasks) == len(set(current_tasks))


@pytest.mark.parametrize(
    ("version", "expected_rows", "first_submitted"),
    [("2.0.9", [(7, 1, 1)], 102), ("3.2.2", [(6, 0, 0), (7, 1, 1)], 263), ("3.4.1", [(6, 0, 0), (7, 1, 1)], 102)],
)
def test_a_retry_overwrites_its_row_or_supersedes_it(snapshot_factory, version, expected_rows, first_submitted):
    *_, tasks = snapshot_factory(version, HOUR, RetryFault("ods", FIRE_TIME, "load"))
    load_rows = [row for row in tasks if row["name"] == "load"]
    assert [(row["state"], row["flag"], row["retry_times"]) for row in load_rows] == expected_rows
    assert load_rows[-1]["first_submit_time"] == format_local_time(FIRE_TIME + first_submitted)


@pytest.mark.parametrize(
    ("version", "start_mode", "start_offset", "has_stale_end_time", "expected_history"),
    [
        ("2.0.9", StartMode.RERUN, 874, True, "SCHEDULER,REPEAT_RUNNING"),
        ("3.2.2", StartMode.RERUN, 874, False, "SCHEDULER,REPEAT_RUNNING"),
        ("3.2.2", StartMode.RECOVER, 1, True, "SCHEDULER,START_FAILURE_TASK_PROCESS"),
        ("3.4.1", StartMode.RERUN, 0, False, "SCHEDULER"),
    ],
)
def test_rerun_or_recovery_reuses_the_run_row(
    snapshot_factory, version, start_mode, start_offset, has_stale_end_time, expected_history
):
    _, run, tasks = snapshot_factory(version, 880, FailureFault("ods", FIRE_TIME, "load", Remediation(600, start_mode)))
    assert (run["state"], run["run_times"], run["history_cmd"]) == (1, 2, expected_history)
    assert (run["start_time"], run["restart_time"]) == (
        format_local_time(FIRE_TIME + start_offset),
        format_local_time(FIRE_TIME + 874),
    )
    assert run["end_time"] == (format_local_time(FIRE_TIME + 275) if has_stale_end_time else None)
    current_tasks = [(row["name"], row["state"]) for row in tasks if row["flag"]]
    assert current_tasks == ([("extract", 1)] if start_mode is StartMode.RERUN else [("extract", 7), ("load", 1)])


@pytest.mark.parametrize(("version", "expected_states"), [("3.1.2", ["FAILURE", "SUCCESS"]), ("3.4.1", [])])
def test_only_the_old_engine_records_final_states_in_the_state_history(snapshot_factory, version, expected_states):
    _, run, _ = snapshot_factory(version, HOUR, FailureFault("ods", FIRE_TIME, "load", Remediation(600)))
    states = [entry["state"] for entry in json.loads(run["state_history"])]
    assert [state for state in states if state in ("FAILURE", "SUCCESS")] == expected_states


def test_a_blocked_task_has_no_row(snapshot_factory):
    _, run, tasks = snapshot_factory("3.2.2", HOUR, FailureFault("ods", FIRE_TIME, "load"))
    assert (run["state"], [row["name"] for row in tasks]) == (6, ["extract", "load", "load"])


@pytest.mark.parametrize(("version", "state", "fire_time"), [("3.2.2", 7, FIRE_TIME - DAY), ("3.4.1", 0, FIRE_TIME)])
def test_a_late_run_is_a_command_and_from_3_3_also_a_queued_row(snapshot_factory, version, state, fire_time):
    tables, run, _ = snapshot_factory(version, 300, LateStartFault("ods", FIRE_TIME, 600))
    assert [row["schedule_time"] for row in tables["t_ds_command"]] == [format_local_time(FIRE_TIME)]
    assert (run["state"], run["schedule_time"]) == (state, format_local_time(fire_time))


def test_triggers_check_ins_and_the_task_group_are_current(snapshot_factory):
    tables, *_ = snapshot_factory("3.2.2", 52)
    trigger_times = {(row["prev_fire_time"], row["next_fire_time"]) for row in tables["qrtz_triggers"]}
    assert trigger_times == {
        (FIRE_TIME * 1000, (FIRE_TIME + DAY) * 1000),
        ((FIRE_TIME - 1800) * 1000, (FIRE_TIME + 1800) * 1000),
    }
    assert {row["last_checkin_time"] for row in tables["qrtz_scheduler_state"]} == {(FIRE_TIME + 50) * 1000}
    assert (len(tables["t_ds_jdbc_registry_data"]), tables["t_ds_task_group"][0]["use_size"]) == (5, 1)


def test_outage_stops_master_heartbeats_and_trigger_updates(snapshot_factory):
    tables, run, _ = snapshot_factory("3.2.2", 600, OutageFault(FIRE_TIME - 100, FIRE_TIME + 1200))
    assert run["schedule_time"] == format_local_time(FIRE_TIME - DAY)
    assert min(row["next_fire_time"] for row in tables["qrtz_triggers"]) == FIRE_TIME * 1000
    assert {row["last_checkin_time"] for row in tables["qrtz_scheduler_state"]} == {(FIRE_TIME - 100) * 1000}
    assert {row["data_key"].split("/")[2] for row in tables["t_ds_jdbc_registry_data"]} == {"worker"}


def test_simulation_rejects_an_earlier_timestamp_and_a_non_empty_or_mismatched_database(installer):
    simulation, url = installer(MULTI_FAULT_SCENARIO, "3.2.2")
    simulation.advance_to(FIRE_TIME)
    with pytest.raises(ValueError, match="is before the current simulation time"):
        simulation.advance_to(FIRE_TIME - 1)
    with Simulation(MULTI_FAULT_SCENARIO) as other, pytest.raises(ValueError, match="not empty"):
        other.install_database(url)
    with (
        Simulation(SimulationScenario(FLEET, START, seed=9)) as other,
        pytest.raises(ValueError, match="was not written by a simulation of this fleet"),
    ):
        other.attach_database(url)


def test_attach_replays_only_the_days_with_active_rows(installer, monkeypatch):
    # The hung run is open across two midnights, so the first attach replays its day and the second does not.
    scenario = SimulationScenario(
        FLEET, START, [HangFault("ods", FIRE_TIME - 4 * DAY, "load", Remediation(2 * DAY + HOUR))]
    )
    simulated_dates = []
    simulate_day = TracedTimeline._simulate_day
    monkeypatch.setattr(
        TracedTimeline,
        "_simulate_day",
        lambda *arguments: simulated_dates.append(arguments[2]) or simulate_day(*arguments),
    )
    single_step, single_step_url = installer(scenario, "3.2.2")
    single_step.advance_to(FIRE_TIME + DAY)
    original, url = installer(scenario, "3.2.2")
    original.advance_to(FIRE_TIME - 2 * DAY)
    for until, expected_day_count in (FIRE_TIME, 3), (FIRE_TIME + DAY, 1):
        simulated_dates.clear()
        with Simulation(scenario).attach_database(url, "dolphinscheduler-3.2.2-postgresql") as attached:
            assert len(simulated_dates) == expected_day_count
            attached.advance_to(until)
    assert dump_tables(url) == dump_tables(single_step_url)


def test_the_demo_schema_is_up_to_date():
    assert SCHEMA_PATH.read_text() == render_schema()


def test_the_demo_database_has_the_rows_of_a_3_2_2_simulation(installer, tmp_path):
    scenario = build_demo_scenario(START)
    simulation, url = installer(scenario, "3.2.2")
    with closing(DemoDatabase(scenario, tmp_path / "demo.db")) as database:
        for timestamp in scenario.start + DAY + HOUR, scenario.start + 2 * DAY + HOUR:
            simulation.advance_to(timestamp)
            database.advance_to(timestamp)
    expected = dump_tables(url)
    del expected["simulation_clock"]
    assert expected["t_ds_task_instance"]
    assert dump_tables(f"sqlite:///{tmp_path}/demo.db") == expected
