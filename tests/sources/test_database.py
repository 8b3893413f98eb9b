"""Tests of the read-only connection to a scheduler's database."""

import socket
from contextlib import closing

import pytest
import sqlalchemy as sa

from dev.testing.servers import HOST, PgBouncer, execute_sql
from healthmon.errors import SourceError
from healthmon.sources import database as database_module
from healthmon.sources.database import Database
from tests.support.fixtures import start_or_skip

PASSWORD = "s3cret@/%:密码é"
SERVERS = ["postgres", "mariadb", "mysql8"]
SETUP_STATEMENTS = ["create table runs (id integer, secret text)", "insert into runs values (1, 'x')"]


@pytest.fixture(params=[*SERVERS, "sqlite"])
def url(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/a b.db" if is_sqlite else request.getfixturevalue(request.param).create_database()
    execute_sql(url, *SETUP_STATEMENTS)
    return url


@pytest.fixture(params=SERVERS, scope="module")
def restricted_url(request):
    """The URL of a user who may read only `runs.id`."""
    url = sa.make_url(request.getfixturevalue(request.param).create_database())
    user = f"reader_{url.database}"
    password = f"password '{PASSWORD}'" if request.param == "postgres" else f"identified by '{PASSWORD}'"
    grants = [f"create user {user} {password}", f"grant select (id) on runs to {user}"]
    execute_sql(url, *SETUP_STATEMENTS, "create table users (id integer)", *grants)
    return url.set(username=user, password=PASSWORD)


def open_database(url):
    return closing(Database(sa.make_url(url).render_as_string(hide_password=False)))


def execute_query(url, statement="select id from runs"):
    with open_database(url) as database, database.open_snapshot() as connection:
        return connection.exec_driver_sql(statement).all()


def get_error_message(url, statement="select id from runs"):
    with pytest.raises(SourceError) as raised:
        execute_query(url, statement)
    message = str(raised.value)
    assert "\n" not in message
    assert "s3cret" not in message
    return message


@pytest.mark.parametrize("statement", ["insert into runs values (2, 'y')", "drop table runs", "create table t (a int)"])
def test_writes_are_rejected_even_for_a_superuser(url, statement):
    assert "readonly" in get_error_message(url, statement).lower().replace("-", "").replace(" ", "")
    assert execute_sql(url, "select id from runs") == [(1,)]


@pytest.mark.parametrize("option", ["autocommit=true", "mode=rw&uri=true"])
def test_no_option_in_the_url_makes_it_writable(url, option):
    get_error_message(f"{url}?{option}", "delete from runs")
    assert execute_sql(url, "select id from runs") == [(1,)]


def test_a_snapshot_does_not_see_later_commits_and_the_next_one_does(url):
    if url.startswith("sqlite"):
        execute_sql(url, "pragma journal_mode = wal")
    count_query = sa.text("select count(*) from runs")
    with open_database(url) as database:
        with database.open_snapshot() as connection:
            assert connection.scalar(count_query) == 1
            execute_sql(url, "insert into runs values (2, 'y')")
            assert connection.scalar(count_query) == 1
        with database.open_snapshot() as connection:
            assert connection.scalar(count_query) == 2


def test_the_server_cancels_a_statement_that_exceeds_the_timeout(url, monkeypatch):
    monkeypatch.setattr(database_module, "STATEMENT_TIMEOUT", 0.25)
    execute_sql(url, "insert into runs (id) values " + ", ".join(f"({number})" for number in range(1000)))
    slow_query = "select sum(a.id + b.id + c.id + d.id) from runs a, runs b, runs c, runs d"
    assert "check the server's load" in get_error_message(url, slow_query)


def test_tables_and_columns_are_found_by_lower_case_names(url):
    quote = sa.create_engine(url).dialect.identifier_preparer.quote_identifier
    execute_sql(url, f"create table {quote('QRTZ')} ({quote('NAME')} int)", f"insert into {quote('QRTZ')} values (7)")
    with open_database(url) as database:
        assert (database.get_column_names("qrtz"), database.get_column_names("absent")) == ({"name"}, set())
        query = sa.select(database.get_table("qrtz").c.name)
        with database.open_snapshot() as connection:
            assert connection.scalar(query) == 7


def test_a_connection_that_the_server_dropped_is_replaced(postgres):
    url = sa.make_url(postgres.create_database())
    with open_database(url) as database:
        assert not database.has_table("runs")
        postgres.execute(
            f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = '{url.database}'"
        )
        with database.open_snapshot() as connection:
            assert connection.scalar(sa.text("select 1")) == 1


def test_nothing_leaks_to_other_clients_of_a_pgbouncer(postgres):
    name = sa.make_url(postgres.create_database()).database
    session_query = "select pg_backend_pid(), name, setting from pg_settings order by name"
    with start_or_skip(PgBouncer(postgres)) as bouncer, open_database(bouncer.build_url(name)) as database:
        url = bouncer.build_url(name)
        before = execute_sql(url, *SETUP_STATEMENTS, session_query)
        for _ in range(10):  # psycopg would prepare a statement on its sixth use
            with database.open_snapshot() as connection:
                assert connection.scalar(sa.text("show statement_timeout")) == "30s"
        assert "read-only" in get_error_message(url, "delete from runs")
        assert execute_sql(url, session_query) == before
        assert execute_sql(url, "insert into runs values (2, 'y')", "select name from pg_prepared_statements") == []


def test_a_password_with_punctuation_and_chinese_connects(restricted_url):
    assert execute_query(restricted_url) == [(1,)]


def test_only_granted_columns_are_listed(restricted_url):
    with open_database(restricted_url) as database:
        assert database.get_column_names("runs") == {"id"}
        with pytest.raises(SourceError, match=r"no table users .* GRANT SELECT"):
            database.get_table("users")


@pytest.mark.parametrize("statement", ["select secret from runs", "select id from users"])
def test_a_missing_grant_names_the_table(restricted_url, statement):
    message = get_error_message(restricted_url, statement)
    assert statement.split()[-1] in message
    assert "GRANT SELECT" in message


def test_a_wrong_password_is_named_as_the_cause(restricted_url):
    assert get_error_message(restricted_url.set(password="s3cret-no")).endswith("check the user name and password")


def test_a_wrong_database_is_named_as_the_cause(restricted_url):
    assert "check the database name" in get_error_message(restricted_url.set(database="absent"))


def test_a_wrong_port_is_named_as_the_cause(restricted_url):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        assert get_error_message(restricted_url.set(port=unused.getsockname()[1])).endswith("check the host and port")


def test_a_wrong_host_is_named_as_the_cause(restricted_url, monkeypatch):
    def raise_resolution_error(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", raise_resolution_error)
    assert get_error_message(restricted_url.set(host="localhost")).endswith("check the host and port")


@pytest.mark.parametrize("options", ["odd=false", "ssl_ca=/absent", "plugin=x", "client_flag=x", "conv=1"])
def test_an_option_that_the_driver_rejects_is_named_as_the_cause(restricted_url, options):
    assert "check the options" in get_error_message(restricted_url.update_query_string(options))


def test_the_error_names_a_file_that_is_not_a_database(tmp_path):
    (tmp_path / "dump.sql").write_text("create table runs (id integer);\n" * 10)
    assert "dump.sql: file is not a database; give the path" in get_error_message(f"sqlite:///{tmp_path}/dump.sql")


def test_a_missing_file_is_not_created(tmp_path):
    assert "absent.db does not exist" in get_error_message(f"sqlite:///{tmp_path}/absent.db")
    assert not list(tmp_path.iterdir())
