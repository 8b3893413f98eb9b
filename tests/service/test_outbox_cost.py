"""Tests that the store's work for a delivery does not grow with the number of open incidents."""

import sqlalchemy as sa

from healthmon.model.runs import Run, RunState
from healthmon.model.workflows import Workflow
from tests.service.delivery_harness import PAGE, RECOVERY

OUTBOX_TABLES = ("outbox", "open_alerts", "incident_messages")


def count_outbox_instructions(harness, incident_count):
    """Return the SQLite instructions that the outbox's statements use for one page and its recovery."""
    source = harness.sources["a"]
    names = [f"job_{index}" for index in range(incident_count)]
    source.catalog += tuple(Workflow(name, name, tags=("core",)) for name in names)
    source.runs += [Run(name, name, RunState.FAILED, harness.now - 9, harness.now - 9, harness.now) for name in names]
    engine = harness.start_replica().context.store.engine
    assert len(harness.pager.messages[0].incidents) == incident_count
    instructions = []

    @sa.event.listens_for(engine, "before_cursor_execute")
    def install_counter(connection, cursor, statement, *_):
        is_counted = any(table in statement for table in OUTBOX_TABLES)
        cursor.connection.set_progress_handler((lambda: instructions.append(None)) if is_counted else None, 1)

    for state in RunState.FAILED, RunState.SUCCEEDED:
        harness.add_run("pay", state)
        harness.run_jobs()
    assert harness.pager.notifications[1:] == [PAGE, RECOVERY]
    return len(instructions)


def test_a_page_and_its_recovery_cost_the_same_with_3000_open_incidents(harness_factory, tmp_path):
    small, large = (
        count_outbox_instructions(harness_factory(f"sqlite:///{tmp_path}/{count}.db"), count) for count in (3, 3000)
    )
    assert 0 < large <= 1.1 * small
