"""Tests of the load that the Azkaban source puts on the database."""

import pytest

from dev.testing.azkaban import AzkabanRowWriter, build_node
from dev.testing.rows import create_granted_user_url
from healthmon.errors import SourceError
from healthmon.utils.units import DAY, HOUR
from tests.support.polling import PollingHarness, poll_once
from tests.support.query_plans import assert_no_scans, capture_selects

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC


@pytest.mark.parametrize("server", ["mariadb", "mysql8"])
def test_an_incremental_poll_scans_no_runs_and_fetches_no_unchanged_blob(request, server):
    url = request.getfixturevalue(server).create_database()
    with AzkabanRowWriter(url, "azkaban-3.80.1-mysql") as azkaban, PollingHarness(url, history=HOUR) as poller:
        azkaban.write_flow()
        azkaban.write_schedule(BASE_TIME - DAY, "0 0 * ? * *")
        starts = enumerate(range(BASE_TIME - 3000 * 60, BASE_TIME, 60))
        rows = (
            azkaban.build_execution_row(
                timestamp, *(("FAILED", timestamp, timestamp + 9) if index % 400 else ["RUNNING"])
            )
            for index, timestamp in starts
        )
        azkaban.insert_rows("execution_flows", *rows)
        poller.poll_source(BASE_TIME)
        azkaban.write_execution(BASE_TIME + 300, "PREPARING")
        assert len(assert_no_scans(url, ["execution_flows"], lambda: poller.poll_source(BASE_TIME + 310))) == 1

        flow = poller.workflows["7/nightly"]
        with capture_selects(url) as selects:
            assert poller.poll_source(BASE_TIME + 325) == []
        assert any("md5" in statement for statement, _ in selects)
        assert not any("enc_type" in statement or "encoding_type" in statement for statement, _ in selects)
        assert poller.workflows["7/nightly"] is flow


def test_the_shipped_grants_are_sufficient_and_a_missing_grant_is_reported(mariadb):
    with AzkabanRowWriter(mariadb.create_database()) as azkaban:
        azkaban.write_flow()
        azkaban.write_schedule(BASE_TIME - DAY, "0 0 0 ? * *")
        azkaban.insert_executor(1, "one")
        azkaban.write_execution(
            BASE_TIME,
            "SUCCEEDED",
            BASE_TIME,
            BASE_TIME + 5,
            [build_node("a", start=BASE_TIME, end=BASE_TIME + 5)],
            flow_data=None,
        )
        url = create_granted_user_url(mariadb, azkaban.url, "azkaban-mysql.sql")
        owner, reader = poll_once(azkaban.url, BASE_TIME + 2 * DAY), poll_once(url, BASE_TIME + 2 * DAY)
        assert (reader.runs, reader.workflows) == (owner.runs, owner.workflows)
        assert (reader.get_run(1).tasks_succeeded, len(reader.health.servers)) == (1, 1)
        azkaban.execute(f"revoke select on triggers from reader_{azkaban.engine.url.database}")
        with pytest.raises(SourceError, match=r"table triggers .* GRANT SELECT"):
            PollingHarness(url)
