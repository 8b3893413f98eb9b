"""Fixtures that find and run the deployment tools."""

import subprocess

import pytest

from dev.testing.servers import MissingProgramError, find_program


@pytest.fixture
def program_finder():
    """A function that returns a program's path, or skips the test if the program is not installed."""

    def find_or_skip(name):
        try:
            return find_program(name)
        except MissingProgramError as error:
            pytest.skip(str(error))

    return find_or_skip


@pytest.fixture
def program_runner(program_finder):
    def run_program(name, *arguments, expected_status=0, **options):
        result = subprocess.run([program_finder(name), *map(str, arguments)], capture_output=True, text=True, **options)
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result

    return run_program
