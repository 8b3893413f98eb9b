"""Tests of the parsing and display of database URLs."""

import pytest
import sqlalchemy as sa

from healthmon.db.urls import format_redacted_url, list_addresses, parse_database_url


@pytest.mark.parametrize(
    ("text", "driver"),
    [
        (" postgres://me@db/ds\n", "postgresql+psycopg"),
        ("postgresql+psycopg2://me@db/ds", "postgresql+psycopg"),
        ("mysql+mysqldb://me@db/ds", "mysql+pymysql"),
        ("MariaDB://me@[::1]:3307/ds", "mysql+pymysql"),
    ],
)
def test_every_scheme_alias_maps_to_the_bundled_driver(text, driver):
    url = parse_database_url(text)
    assert (url.drivername, url.database) == (driver, "ds")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("jdbc:h2:mem:ds;PASSWORD=hunter2", "unsupported JDBC URL"),
        ("jdbc:oracle:thin:me/hunter2@db:1521:ds", "unsupported JDBC URL"),
        ("jdbc:sqlserver://db;password=hunter2", "sqlserver:// is not supported"),
        ("postgresql://me@db/ds?sslmode=require;password=hunter2", "expected & between options"),
        ("mysql://me:hunter2@db/ds?ssl_mode=odd", "expected DISABLED, PREFERRED"),
        ("mysql://me:hunter2@db/ds?useSSL=odd", "expected true or false"),
        ("mysql://me:hunter2@a:1,b:99999/ds", "port"),
        ("oracle://me:hunter2@db/ds", "oracle:// is not supported"),
        ("mysql://me:a@hunter2@db/ds", "%40"),
        ("mysql://me:a@b/hunter2@db/ds", "%40"),
        ("mysql://me:a@hunter2/b?c@db/ds", "%40"),
        ("mysql://me:hunter2/ds", "invalid database URL"),
        ("mysql://me:hunter2@db:99999/ds", "port"),
        ("mysql://me:hunter2@db", "no database name"),
    ],
)
def test_an_invalid_url_error_names_the_cause_and_omits_the_password(text, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        parse_database_url(text)
    assert "hunter2" not in str(raised.value)


def test_a_redacted_url_omits_the_password_and_options():
    assert (
        format_redacted_url(parse_database_url("postgres://me:a@db:1/ds?sslpassword=b@c")) == "postgresql://me@db:1/ds"
    )


def test_a_redacted_url_omits_a_password_in_the_user_name():
    assert format_redacted_url(parse_database_url("mysql://me%3Ahunter2@db/ds")) == "mysql://me@db/ds"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "jdbc:mysql://db:3306/ds?useUnicode=true&characterEncoding=UTF-8&autoReconnect=true"
            "&serverTimezone=Asia/Shanghai&user=hm&password=a@b/c%26d",
            "mysql+pymysql://hm:a%40b%2Fc%26d@db:3306/ds?serverTimezone=Asia/Shanghai",
        ),
        (
            r"jdbc\:mysql\://db\:3306/ds?serverTimezone\=GMT%2B8&amp;useSSL\=false",
            "mysql+pymysql://db:3306/ds?serverTimezone=GMT%2B8&sslmode=DISABLED",
        ),
        ("JDBC:mariadb://db/ds?serverTimezone=GMT+8", "mysql+pymysql://db/ds?serverTimezone=GMT%2B8"),
        ("jdbc:mysql://db/ds?connectionTimeZone=SERVER&sessionVariables=a=1;b=2", "mysql+pymysql://db/ds"),
        (
            "jdbc:postgresql://me:pw@db:5432/ds?currentSchema=etl&sslmode=require&stringtype=unspecified",
            "postgresql+psycopg://me:pw@db:5432/ds?currentSchema=etl&sslmode=require",
        ),
        ("jdbc:postgresql://db/ds?ssl=true", "postgresql+psycopg://db/ds?sslmode=verify-full"),
        (
            "jdbc:postgresql://db/ds?ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory",
            "postgresql+psycopg://db/ds?sslmode=require",
        ),
        ("postgresql://db/ds?ssl=true", "postgresql+psycopg://db/ds?sslmode=require"),
        (
            "jdbc:postgresql://db/ds?targetServerType=preferSecondary",
            "postgresql+psycopg://db/ds?target_session_attrs=prefer-standby",
        ),
        (
            "postgresql://db/ds?options=-csearch_path%3Dairflow%20-cwork_mem%3D1MB",
            "postgresql+psycopg://db/ds?currentSchema=airflow&options=-cwork_mem%3D1MB",
        ),
    ],
)
def test_a_url_keeps_the_options_that_have_an_equivalent(text, expected):
    assert parse_database_url(text) == sa.make_url(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:pw@a:1,b/ds", [("a", 1), ("b", 5432)]),
        ("jdbc:mysql:loadbalance://a,[::1]:2/ds?password=x@y", [("a", 3306), ("::1", 2)]),
        ("mysql://me:a,b@db/ds", [("db", 3306)]),
    ],
)
def test_several_hosts_are_listed_in_order(text, expected):
    assert list_addresses(parse_database_url(text)) == expected
