"""Real database servers on the loopback interface, started from locally installed binaries.

    with Postgres("shared_buffers=1GB") as server:
        url = server.create_database()

Options are the server's own `name=value` settings. They override this module's defaults, which disable durability.
"""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa

HOST = "127.0.0.1"


class MissingProgramError(Exception):
    pass


def find_free_port():
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        return listener.getsockname()[1]


def wait_until(check, timeout=30, interval=0.03):
    """Poll `check` and return its first truthy result. A connection error counts as a falsy result."""
    deadline = time.monotonic() + timeout
    while True:
        connection_error = None
        try:
            if result := check():
                return result
        except (ConnectionError, sa.exc.OperationalError) as error:
            connection_error = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"{check} was still false after {timeout} s") from connection_error
        time.sleep(interval)


@contextmanager
def run_process(command, *, stop_signal=signal.SIGTERM, **popen_options):
    """Start `command`, yield its process, and terminate the process on exit."""
    with subprocess.Popen([str(argument) for argument in command], **popen_options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_signal)
            process.send_signal(signal.SIGCONT)  # a test may have suspended it
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def find_program(name, *directories):
    """Return the path of `name`, searching `directories`, then PATH, then /usr/sbin."""
    if program_path := shutil.which(
        name, path=os.pathsep.join([*map(str, directories), *os.get_exec_path(), "/usr/sbin"])
    ):
        return program_path
    raise MissingProgramError(f"{name} is not installed")


def execute_sql(url, *statements):
    """Execute `statements` verbatim in autocommit mode, and return the rows of the last one."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect().execution_options(no_parameters=True) as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else []


class LocalDatabaseServer:
    """A temporary database server. Every user except the superuser needs a password."""

    driver: str
    superuser: str
    system_database: str
    stop_signal = signal.SIGTERM
    is_root_forbidden = False

    def __init__(self, *options):
        self.options = options
        self.process = None
        self._database_counter = itertools.count(1)
        self._exit_stack = ExitStack()

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="healthmon-server-"))
        self.data_directory = self.directory / "data"
        self.log_path = self.directory / "log"
        try:
            if account := self._get_account_options():
                shutil.chown(self.directory, account["user"])
            self._initialize_data_directory()
            self.port = find_free_port()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        """Start or restart the server with the same port and data, and wait until it accepts queries."""
        with self.log_path.open("ab") as log:
            self.process = self._exit_stack.enter_context(
                run_process(
                    self._build_command(),
                    stop_signal=self.stop_signal,
                    stdout=log,
                    stderr=log,
                    **self._get_launch_options(),
                )
            )
        wait_until(self._is_ready, timeout=120)

    def stop(self):
        self._exit_stack.close()

    def build_url(self, database=None, user=None, password=None):
        url = sa.URL.create(
            self.driver, user or self.superuser, password, HOST, self.port, database or self.system_database
        )
        return url.render_as_string(hide_password=False)

    def execute(self, *statements):
        return execute_sql(self.build_url(), *statements)

    def create_database(self):
        name = f"test_{next(self._database_counter)}"
        self.execute(f"create database {name}")
        return self.build_url(name)

    def _initialize_data_directory(self):
        raise NotImplementedError

    def _build_command(self):
        raise NotImplementedError

    def _is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(
                f"{type(self).__name__} exited with status {self.process.returncode} before it was ready:\n"
                f"{self.log_path.read_text()}"
            )
        return self.execute("select 1")

    def _get_account_options(self):
        return {"user": "nobody", "extra_groups": []} if self.is_root_forbidden and os.geteuid() == 0 else {}

    def _get_launch_options(self):
        return {"cwd": self.directory, "stdin": subprocess.DEVNULL, **self._get_account_options()}

    def _run_command(self, *command):
        result = subprocess.run(command, capture_output=True, text=True, **self._get_launch_options())
        if result.returncode:
            raise RuntimeError(f"{command[0]} exited with status {result.returncode}:\n{result.stdout}{result.stderr}")


class Postgres(LocalDatabaseServer):
    driver = "postgresql+psycopg"
    superuser = system_database = "postgres"
    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to disconnect
    is_root_forbidden = True

    def _find_binary(self, name):
        return find_program(name, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))

    def _initialize_data_directory(self):
        self._run_command(
            self._find_binary("initdb"), "--no-sync", "--no-locale", "-EUTF8", "-U", self.superuser, self.data_directory
        )
        (self.data_directory / "pg_hba.conf").write_text(
            f"host all,replication {self.superuser} {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        )

    def _build_command(self):
        settings = [f"listen_addresses={HOST}", f"port={self.port}", "unix_socket_directories=", "timezone=UTC"]
        settings += ["fsync=off", "full_page_writes=off", "max_connections=200", *self.options]
        return [self._find_binary("postgres"), "-D", self.data_directory, *(f"--{setting}" for setting in settings)]


class PostgresStandby(Postgres):
    """A streaming replica of a running server."""

    def __init__(self, primary, *options):
        super().__init__(*options)
        self._primary = primary

    def _initialize_data_directory(self):
        primary = f"host={HOST} port={self._primary.port} user={self.superuser}"
        self._run_command(
            self._find_binary("pg_basebackup"), "-d", primary, "-D", self.data_directory, "-R", "--no-sync", "-cfast"
        )


class MariaDB(LocalDatabaseServer):
    driver = "mysql+pymysql"
    superuser = "root"
    system_database = "mysql"

    def __exit__(self, *_):
        if self.process:
            self.process.kill()  # a clean shutdown takes seconds, and the data is deleted next
        super().__exit__()

    def _initialize_data_directory(self):
        install = find_program("mariadb-install-db")
        self._run_command(
            install, *self._build_storage_options(), "--auth-root-authentication-method=normal", "--skip-test-db"
        )

    def _build_daemon_command(self):
        return [find_program("mariadbd"), *self._build_storage_options()]

    def _build_storage_options(self):
        account = ["--user=root"] if os.geteuid() == 0 else []
        directory_options = [f"--datadir={self.data_directory}", f"--tmpdir={self.directory}"]
        return ["--no-defaults", *directory_options, *account, "--innodb-flush-method=nosync", "--innodb-doublewrite=0"]

    def _build_command(self):
        settings = [f"bind-address={HOST}", f"port={self.port}", f"socket={self.directory}/socket"]
        settings += ["character-set-server=utf8mb4", "default-time-zone=+00:00", "innodb-flush-log-at-trx-commit=0"]
        return [*self._build_daemon_command(), *(f"--{setting}" for setting in [*settings, *self.options])]


class MySQL8(MariaDB):
    """MySQL 8 from the directory in HEALTHMON_MYSQL8, because the `mysqld` on PATH is usually MariaDB's."""

    def _initialize_data_directory(self):
        self._run_command(*self._build_daemon_command(), "--initialize-insecure")

    def _build_daemon_command(self):
        if not (program := shutil.which("mysqld", path=os.environ.get("HEALTHMON_MYSQL8", ""))):
            raise MissingProgramError("mysqld not found; set HEALTHMON_MYSQL8 to the directory of MySQL 8's mysqld")
        return [program, *self._build_storage_options(), "--mysqlx=off", "--skip-log-bin"]


class PgBouncer(LocalDatabaseServer):
    """Transaction pooling over one server connection, so that one client's session state is visible to the next."""

    driver = Postgres.driver
    superuser = system_database = Postgres.superuser
    is_root_forbidden = True
    stop_signal = signal.SIGKILL  # it has no data, and a background job inherits SIGQUIT as ignored

    def __init__(self, postgres, *options):
        super().__init__(*options)
        self._postgres = postgres

    def _initialize_data_directory(self):
        (self.directory / "users").write_text(f'"{self.superuser}" ""\n')

    def _build_command(self):
        settings = [f"listen_addr={HOST}", f"listen_port={self.port}", "unix_socket_dir=", "auth_type=trust"]
        settings += ["auth_file=users", "pool_mode=transaction", "default_pool_size=1", *self.options]
        databases = f"* = host={HOST} port={self._postgres.port}"
        (self.directory / "pgbouncer.ini").write_text("\n".join(["[databases]", databases, "[pgbouncer]", *settings]))
        return [find_program("pgbouncer"), "pgbouncer.ini"]
