"""Tests of connections as deployments have them: TLS, several hosts, a schema of its own, and PgBouncer."""

import shutil
import socket
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
import trustme

from dev.testing.servers import HOST, MariaDB, PgBouncer, Postgres, execute_sql
from healthmon.cli.check import run_check
from healthmon.config.loading import build_settings_for_url
from healthmon.config.settings import Settings
from healthmon.errors import SourceError, StoreError
from healthmon.sources import open_source
from healthmon.sources.database import Database
from healthmon.store.database import Store
from healthmon.store.leases import LeaseManager
from tests.deploy.artifacts import apply_grants
from tests.sources.scheduler_adapters import AirflowAdapter, DolphinSchedulerAdapter
from tests.support.fixtures import start_or_skip

CIPHER_QUERY = "show session status like 'Ssl_cipher'"


@pytest.fixture(scope="module")
def certificates():
    """A directory with a certificate for the name `localhost` only, its authority, and an unrelated authority."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory, authority = Path(directory_name), trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        trustme.CA().cert_pem.write_to_path(directory / "other.pem")
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        directory.chmod(0o755)
        yield directory


@pytest.fixture(scope="module")
def tls_mariadb(certificates):
    with start_or_skip(MariaDB(*(f"ssl-{name}={certificates}/server.pem" for name in ("cert", "key")))) as server:
        yield server


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        yield unused.getsockname()[1]


def query_row(url, statement="select 1"):
    with closing(Database(url)) as database, database.open_snapshot() as connection:
        return connection.exec_driver_sql(statement).one()


def detect_kind(url):
    with closing(open_source(build_settings_for_url(url, "UTC").sources[0])) as source:
        return source.kind


@pytest.mark.parametrize(
    ("host", "options", "is_encrypted"),
    [
        (HOST, "", True),
        (HOST, "useSSL=false", False),
        (HOST, "ssl-mode=DISABLED", False),
        (HOST, "ssl=true", True),
        (HOST, "useSSL=true&requireSSL=true&verifyServerCertificate=false", True),
        (HOST, "ssl_mode=REQUIRED", True),
        (HOST, "sslMode=VERIFY_CA&ssl_ca={}/ca.pem", True),
        (HOST, "ssl_ca={}/ca.pem&ssl_check_hostname=false", True),
        ("localhost", "ssl_ca={}/ca.pem", True),
        ("localhost", "ssl_ca={}/ca.pem&ssl_verify_cert=true&ssl_verify_identity=true", True),
        ("localhost", "sslMode=verify-full&serverSslCert={}/ca.pem", True),
    ],
)
def test_mysql_tls_options_decide_encryption(tls_mariadb, certificates, host, options, is_encrypted):
    url = f"mysql://root@{host}:{tls_mariadb.port}/mysql?{options.format(certificates)}"
    assert bool(query_row(url, CIPHER_QUERY)[1]) is is_encrypted


@pytest.mark.parametrize(
    "options",
    [
        "ssl_mode=VERIFY_CA&ssl_ca={}/other.pem",
        "ssl_mode=VERIFY_IDENTITY&ssl_ca={}/ca.pem",
        "ssl_ca={}/ca.pem",
        "useSSL=true&verifyServerCertificate=true",
    ],
)
def test_an_unverifiable_mysql_certificate_is_refused(tls_mariadb, certificates, options):
    with pytest.raises(SourceError, match=r"certificate verify failed.*check the TLS options"):
        query_row(f"mysql://root@{HOST}:{tls_mariadb.port}/mysql?{options.format(certificates)}")


@pytest.mark.parametrize(("fixture", "options"), [("mariadb", "useSSL=true"), ("postgres", "ssl=true")])
def test_a_url_that_requests_tls_never_connects_without_it(request, fixture, options):
    with pytest.raises(SourceError, match="check the TLS options"):
        query_row(f"{request.getfixturevalue(fixture).build_url()}?{options}")


def test_a_postgresql_jdbc_url_verifies_the_certificate(certificates):
    server = Postgres("ssl=on", "ssl_cert_file=server.pem", "ssl_key_file=server.pem")
    server.options, tls_options = (), server.options
    with start_or_skip(server):
        server.stop()
        key_path = server.data_directory / "server.pem"
        key_path.write_bytes((certificates / "server.pem").read_bytes())
        key_path.chmod(0o600)
        shutil.chown(key_path, server.data_directory.owner())
        server.options = tls_options
        server.start()
        url = f"jdbc:postgresql://localhost:{server.port}/postgres?user=postgres&ssl=true&sslrootcert={certificates}"
        assert query_row(f"{url}/ca.pem", "select ssl from pg_stat_ssl where pid = pg_backend_pid()") == (True,)
        with pytest.raises(SourceError, match="certificate verify failed"):
            query_row(f"{url}/other.pem")


@pytest.mark.parametrize("fixture", ["postgres", "mariadb"])
@pytest.mark.parametrize("is_first_host_up", [True, False])
def test_the_first_reachable_host_is_used(request, closed_port, fixture, is_first_host_up):
    server = request.getfixturevalue(fixture)
    ports = (server.port, closed_port) if is_first_host_up else (closed_port, server.port)
    hosts = ",".join(f"{HOST}:{port}" for port in ports)
    scheme = server.driver.partition("+")[0]
    assert query_row(f"jdbc:{scheme}://{hosts}/{server.system_database}?user={server.superuser}") == (1,)


def test_a_server_without_read_only_transactions_is_readable(mariadb):
    """TiDB answers the statement with error 1235, which MariaDB is made to imitate."""
    with closing(Database(mariadb.build_url())) as database:
        refused_statements = []

        @sa.event.listens_for(database._engine, "before_cursor_execute", retval=True)
        def refuse_read_only(_connection, _cursor, statement, parameters, *_):
            if "read only" in statement:
                refused_statements.append(statement)
                return "signal sqlstate '42000' set mysql_errno = 1235", parameters
            return statement, parameters

        assert database.has_table("user")
        assert refused_statements


@pytest.fixture
def move_to_schema(postgres):
    """Return a function that creates a scheduler's tables in the schema `etl`, and returns the database's URL."""

    def create_tables(adapter_class, version):
        with closing(adapter_class(postgres.create_database(), version)) as scheduler:
            url = scheduler.source_config["url"]
        execute_sql(url, "alter schema public rename to etl", "revoke all on schema etl from public")
        execute_sql(url, "create schema public")
        return url

    return create_tables


@pytest.mark.parametrize(
    ("kind", "adapter_class", "version"),
    [("airflow", AirflowAdapter, "airflow-3.4.1-postgresql"), ("dolphinscheduler", DolphinSchedulerAdapter, "3.4.1")],
)
def test_a_scheduler_in_its_own_schema_is_readable_with_the_shipped_grants(
    postgres, move_to_schema, kind, adapter_class, version
):
    script = f"{kind}-postgresql"
    with apply_grants(postgres, {script: move_to_schema(adapter_class, version)}) as urls:
        for options in "", "?currentSchema=etl", "?options=-csearch_path%3Detl":
            assert detect_kind(urls[script] + options) == kind


def test_schema_errors_name_the_schema_and_the_fix(postgres, move_to_schema):
    url = move_to_schema(AirflowAdapter, "airflow-3.4.1-postgresql")
    with start_or_skip(PgBouncer(postgres)) as bouncer:
        assert detect_kind(bouncer.build_url(sa.make_url(url).database) + "?options=-csearch_path%3Detl") == "airflow"
    postgres.execute("create user no_usage password 'no_usage_password'")
    with pytest.raises(SourceError, match="GRANT USAGE ON SCHEMA etl"):
        detect_kind(postgres.build_url(sa.make_url(url).database, "no_usage", "no_usage_password"))
    execute_sql(url, "create schema staging", "create table staging.dag_run (id integer)")
    with pytest.raises(SourceError, match="schema etl and in staging; select one with the URL option currentSchema"):
        detect_kind(url)


def test_a_store_works_behind_pgbouncer_in_session_mode(postgres):
    name = sa.make_url(postgres.create_database()).database
    with (
        start_or_skip(PgBouncer(postgres, "pool_mode=session", "default_pool_size=10")) as bouncer,
        closing(Store(bouncer.build_url(name))) as store,
    ):
        with store.begin_read() as connection:
            assert connection.scalar(sa.text("show idle_in_transaction_session_timeout")) == "20s"
        with closing(LeaseManager(store)) as leases:
            lease = leases.acquire_lease("alerts")
            assert lease is not None
            assert leases.acquire_lease("alerts") is None
            lease.release_lock()


@pytest.mark.parametrize("options", [(), ("default_pool_size=5", "min_pool_size=2", "server_round_robin=1")])
def test_a_store_behind_pgbouncer_in_transaction_mode_is_refused(postgres, options):
    name = sa.make_url(postgres.create_database()).database
    with start_or_skip(PgBouncer(postgres, *options)) as bouncer, pytest.raises(StoreError, match="transaction mode"):
        Store(bouncer.build_url(name))


def test_a_store_uses_the_schema_and_the_reachable_host_of_its_url(postgres, closed_port):
    url = postgres.create_database()
    execute_sql(url, "create schema monitoring", "create table public.unrelated (id integer)")
    hosts = f"{HOST}:{closed_port},{HOST}:{postgres.port}"
    Store(f"postgresql://postgres@{hosts}/{sa.make_url(url).database}?currentSchema=monitoring").close()
    assert execute_sql(url, "select count(*) from monitoring.healthmon_version") == [(1,)]


def test_a_store_uses_the_target_session_attrs_of_its_url(postgres):
    with pytest.raises(StoreError, match="not in hot standby mode"):
        Store(f"{postgres.create_database()}?target_session_attrs=standby")


def test_check_opens_the_store_without_creating_it(postgres, closed_port, capsys):
    store_url = postgres.create_database()
    with closing(AirflowAdapter(postgres.create_database(), "airflow-3.4.1-postgresql")) as scheduler:
        config = {"sources": [scheduler.source_config | {"name": "af"}], "store": store_url}
    assert run_check(Settings.model_validate(config), send=False) == 0
    assert execute_sql(store_url, "select count(*) from pg_tables where schemaname = 'public'") == [(0,)]
    config["store"] = f"postgresql://postgres@{HOST}:{closed_port}/hm"
    assert run_check(Settings.model_validate(config), send=False) == 1
    assert f"{closed_port}/hm cannot be used" in capsys.readouterr().err
