"""Start a DolphinScheduler master, worker and API server from their published jars."""

import os
import signal
import subprocess
import zipfile
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from pymysql.constants.CLIENT import MULTI_STATEMENTS

from dev.testing.servers import HOST, execute_sql, find_program, wait_until
from tests.deploy.artifacts import fetch_response
from tests.live.maven import resolve_classpath

TIMEZONE = "Asia/Shanghai"
API_PORT = 12345
ZOOKEEPER_ARGUMENTS = [
    "-Dzookeeper.admin.enableServer=false",
    "-Dzookeeper.jmx.log4j.disable=true",
    *("org.apache.zookeeper.server.ZooKeeperServerMain", "2181", "zookeeper-data"),
]
DDL_JAR_PATTERN = "dolphinscheduler-dao-*-sources.jar"
MAIN_CLASSES = {
    "master": "org.apache.dolphinscheduler.server.master.MasterServer",
    "worker": "org.apache.dolphinscheduler.server.worker.WorkerServer",
    "api": "org.apache.dolphinscheduler.api.ApiApplicationServer",
}
READINESS_ENDPOINTS = {
    "master": (5679, "/actuator/health/readiness"),
    "worker": (1235, "/actuator/health/readiness"),
    "api": (API_PORT, "/dolphinscheduler/actuator/health/readiness"),
}
JVM_OPTIONS = ["-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:+IgnoreUnrecognizedVMOptions"]
JVM_OPTIONS += [
    f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in ("java.lang", "java.lang.invoke", "java.util")
]


def resolve_classpaths(release):
    """Return the jars of each server. Maven needs the host's network, so call this before isolating it."""
    pom_path = Path(__file__).with_name("pom.xml")
    return {server: resolve_classpath(pom_path, release=release, server=server) for server in MAIN_CLASSES}


class Cluster:
    """One server of each role, with its default settings. `registry_type` is "zookeeper" or "jdbc"."""

    api_url = f"http://{HOST}:{API_PORT}/dolphinscheduler"

    def __init__(self, classpaths, database_url, registry_type, directory):
        self.database_url = database_url
        self._classpaths, self._registry_type, self._directory = classpaths, registry_type, directory
        self._processes = {}

    def __enter__(self):
        self._create_tables()
        try:
            if self._registry_type == "zookeeper":
                self._start_jvm("zookeeper", self._classpaths["master"], ZOOKEEPER_ARGUMENTS)
            for server in MAIN_CLASSES:
                self.start_server(server)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in list(self._processes):
            self.kill_server(server)

    def start_server(self, server):
        properties = [f"-D{name}={value}" for name, value in self._build_properties().items()]
        self._start_jvm(server, self._classpaths[server], [*properties, MAIN_CLASSES[server]])
        wait_until(lambda: self._is_ready(server), timeout=600, interval=1)

    def kill_server(self, server):
        """Send SIGKILL to the server and the tasks that it runs, as the loss of its host would."""
        process = self._processes.pop(server)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _start_jvm(self, server, jars, arguments):
        classpath = os.pathsep.join(str(jar) for jar in jars if not jar.match(DDL_JAR_PATTERN))
        with (self._directory / f"{server}.log").open("ab") as log_file:
            self._processes[server] = subprocess.Popen(
                [find_program("java"), *JVM_OPTIONS, *arguments],
                cwd=self._directory,
                env={"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "CLASSPATH": classpath},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def _is_ready(self, server):
        if (status := self._processes[server].poll()) is not None:
            raise RuntimeError(f"the {server} exited with status {status}; its logs are in {self._directory}")
        return fetch_response(*READINESS_ENDPOINTS[server])

    def _create_tables(self):
        dialect = sa.make_url(self.database_url).get_backend_name()
        [ddl_jar] = (jar for jar in self._classpaths["master"] if jar.match(DDL_JAR_PATTERN))
        script = zipfile.Path(ddl_jar, f"sql/dolphinscheduler_{dialect}.sql").read_text(encoding="utf-8")
        execute_sql(self.database_url + (f"?client_flag={MULTI_STATEMENTS}" if dialect == "mysql" else ""), script)

    def _build_properties(self):
        url = sa.make_url(self.database_url)
        dialect = url.get_backend_name()
        jdbc_url = f"jdbc:{dialect}://{url.host}:{url.port}/{url.database}"
        return {
            "user.timezone": TIMEZONE,
            "spring.jackson.time-zone": TIMEZONE,
            **({"spring.profiles.active": "mysql"} if dialect == "mysql" else {}),
            "spring.datasource.url": jdbc_url,
            "spring.datasource.username": url.username,
            "spring.datasource.password": "",
            "spring.cloud.kubernetes.enabled": "false",
            "registry.type": self._registry_type,
            "registry.hikari-config.jdbc-url": jdbc_url,
            "registry.hikari-config.username": url.username,
            "registry.session-timeout": "20s",
            "registry.zookeeper.block-until-connected": "60s",
            "management.endpoint.health.probes.enabled": "true",
            "python-gateway.enabled": "false",
            "data.basedir.path": self._directory / "data",
            "resource.storage.upload.base.path": self._directory / "resources",
            # Tasks run as the current user, and no operating system user is created.
            "sudo.enable": "false",
            "worker.tenant-config.default-tenant-enabled": "true",
            "worker.tenant-auto-create": "false",
            "worker.tenant-config.auto-create-tenant-enabled": "false",
            # A busy test host must not make the servers refuse work.
            **{f"{server}.server-load-protection.enabled": "false" for server in ("master", "worker")},
            **{f"{server}.max-cpu-load-avg": 1000 for server in ("master", "worker")},
        }


class ExternalCluster:
    """A cluster that is already running on this host.

    `control_program` is called as `PROGRAM kill|start master|worker`, and returns once the action has taken effect.
    """

    def __init__(self, api_url, database_url, control_program):
        self.api_url, self.database_url, self._control_program = api_url, database_url, control_program

    def start_server(self, server):
        subprocess.run([self._control_program, "start", server], check=True)

    def kill_server(self, server):
        subprocess.run([self._control_program, "kill", server], check=True)
