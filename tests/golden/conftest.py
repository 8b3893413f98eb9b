"""Fixtures that fix the terminal environment, and compare outputs with the golden files."""

import pytest

from tests.golden.comparison import EXPECTED_DIRECTORY, build_golden_files, compute_diff, write_files


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    """Remove the environment variables that change the colours or the layout of tables."""
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TERM", "COLUMNS", "LINES":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def assert_matches_golden(request, tmp_path_factory):
    """Return a function that compares the outputs of a case with its golden files, or updates those."""

    def assert_matches(case_name, outputs, verbatim_names):
        output_directory = tmp_path_factory.getbasetemp() / "golden" / case_name
        write_files(output_directory, outputs)
        files = build_golden_files(outputs, verbatim_names)
        if request.config.getoption("--update-golden"):
            write_files(EXPECTED_DIRECTORY / case_name, files)
        elif diff := compute_diff(EXPECTED_DIRECTORY / case_name, files):
            pytest.fail(
                f"The outputs in {output_directory} differ from the golden files. "
                f"If that is intended, run `pytest tests/golden --update-golden`.\n{diff}",
                pytrace=False,
            )

    return assert_matches
