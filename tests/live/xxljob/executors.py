"""Executor processes that run ScenarioExecutor.java on the published xxl-job-core."""

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from dev.testing.servers import HOST, find_free_port, find_program, run_process
from tests.live.maven import resolve_classpath

SOURCE_DIRECTORY = Path(__file__).parent
JVM_OPTIONS = (
    *("-Xmx96m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
    *("-Djava.net.preferIPv4Stack=true", "--add-opens=java.base/java.net=ALL-UNNAMED"),
)


class ExecutorProcess(NamedTuple):
    address: str
    process: subprocess.Popen


class ExecutorPool(ExitStack):
    """Starts executors in `working_directory`, and kills them when the block ends."""

    def __init__(self, working_directory, admin_url, version, access_token):
        super().__init__()
        self._working_directory, self._admin_url, self.access_token = working_directory, admin_url, access_token
        jar_paths = resolve_classpath(SOURCE_DIRECTORY / "pom.xml", **{"xxljob.version": version})
        self._classpath = os.pathsep.join(map(str, [working_directory, *jar_paths]))
        options = ["-proc:none", "-cp", self._classpath, "-d", working_directory]
        subprocess.run([find_program("javac"), *options, SOURCE_DIRECTORY / "ScenarioExecutor.java"], check=True)

    def start_executor(self, application_name):
        port = find_free_port()
        command = [find_program("java"), *JVM_OPTIONS, "-cp", self._classpath, "ScenarioExecutor"]
        process = run_process(
            [*command, self._admin_url, application_name, port],
            stop_signal=signal.SIGKILL,
            cwd=self._working_directory,
            env=os.environ | {"ACCESS_TOKEN": self.access_token},
        )
        return ExecutorProcess(f"http://{HOST}:{port}/", self.enter_context(process))

    def has_started(self, job_id):
        """Return whether the handler `wait_for_release` has begun to run for `job_id`."""
        return (self._working_directory / f"started-{job_id}").exists()

    def release_job(self, job_id):
        """Let the handler `wait_for_release` return for `job_id`, now and in later runs."""
        (self._working_directory / f"release-{job_id}").touch()
