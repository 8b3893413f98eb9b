"""Tests of the log channel."""

from healthmon.channels.log import LogChannel
from tests.channels.samples import build_message


def test_a_page_is_one_warning_in_which_a_name_cannot_inject_a_log_line(caplog):
    LogChannel().send_message(build_message(text="load\x1b[2J\nERROR forged"))
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert record.getMessage() == "page for trade: ods_orders failed\n    load [2J\n    ERROR forged"
