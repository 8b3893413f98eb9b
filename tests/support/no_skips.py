"""pytest hooks that turn a skip into a failure if HEALTHMON_NO_SKIPS=1, so that a missing server is noticed."""

import os

import pytest


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("HEALTHMON_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"HEALTHMON_NO_SKIPS=1 forbids skipping: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
