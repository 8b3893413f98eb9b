"""Tests of the removal of credentials from text."""

import pytest

from healthmon.utils.redaction import redact_text, register_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot parse 'postgres//etl:hunter2@dwh/prod'", "cannot parse 'postgres//etl:***@dwh/prod'"),
        ("mysql+pymysql://etl:a@b:c/d@db:3306/x failed", "mysql+pymysql://etl:***@db:3306/x failed"),
        ("jdbc:mysql://etl:hunter2@db/x", "jdbc:mysql://etl:***@db/x"),
        ("redis://:hunter2@[::1]/0", "redis://:***@[::1]/0"),
        ("kafka://etl:hunter2@a:9092,kafka://etl:hunter3@b", "kafka://etl:***@a:9092,kafka://etl:***@b"),
        ('{"dsn":"mysql://etl:hunter2@db","url":"https://a"}', '{"dsn":"mysql://etl:***@db","url":"https://a"}'),
        ("postgresql://etl:hunter2@:5432/x", "postgresql://etl:***@:5432/x"),
        ("postgresql://etl:hunter2@${HOST}/x", "postgresql://etl:***@${HOST}/x"),
        ("etl:hunter2@tcp(db:3306)/x", "etl:***@tcp(db:3306)/x"),
        ("jdbc:oracle:thin:scott/tiger@db:1521", "jdbc:oracle:thin:scott/***@db:1521"),
        ("git clone https://hunter2@example.com/a", "git clone https://***@example.com/a"),
        ("host=db password=hunter2 port=1", "host=db password=*** port=1"),
        ("host=db password='hunter 2' port=1", "host=db password=*** port=1"),
        ("Server=db;PWD={hunter;2} x", "Server=db;PWD=*** x"),
        ("password   =\thunter2", "password   =\t***"),
        ("dbPass=hunter2", "dbPass=***"),
        ("<password>hunter 2</password>", "<password>***</password>"),
        ("PGPASSWORD=hunter2 psql", "PGPASSWORD=*** psql"),
        ("{'user': 'a', 'password': 'hunter 2', 'port': 1}", "{'user': 'a', 'password': ***, 'port': 1}"),
        ('{"client_secret":"hun\\"ter2"}', '{"client_secret":***}'),
        ('{\\"token\\": \\"hunter2\\"}', '{\\"token\\": ***'),
        ("connect(passwd=b'hunter 2')", "connect(passwd=***)"),
        ("AWS_SECRET_ACCESS_KEY=a/b+c", "AWS_SECRET_ACCESS_KEY=***"),
        ("fs.oss.accessKeySecret: hunter2", "fs.oss.accessKeySecret: ***"),
        ("X-Api-Key: hunter2", "X-Api-Key: ***"),
        ("Authorization: Basic aHVudGVyMg==", "Authorization: ***"),
        ("sent Bearer hunter2hunter2 and got 401", "sent Bearer *** and got 401"),
        ("https://example.com/send?key=hunter2&a=1", "https://example.com/send?key=***&a=1"),
        ("https://example.com/send?access_token=hunter2", "https://example.com/send?access_token=***"),
        ("https://hooks.slack.com/services/T0/B0/hunter2", "https://hooks.slack.com/services/***"),
        ("sqoop --password hunter2 --table t", "sqoop --password *** --table t"),
        ("mysqldump -h db -P3306 -uroot -phunter2 shop", "mysqldump -h db -P3306 -uroot -p*** shop"),
        ("['sqoop', '--password', 'hunter 2', '-m'] failed", "['sqoop', '--password', ***, '-m'] failed"),
        ("['mysql', '-u', 'root', '-phunter2'] failed", "['mysql', '-u', 'root', '-p***'] failed"),
        ("['sshpass', '-p', 'hunter2', 'ssh'] failed", "['sshpass', '-p', '***', 'ssh'] failed"),
        ("['curl', '-u', 'etl:hunter2'] failed", "['curl', '-u', 'etl:*** failed"),
        ("curl -u etl:hunter2 example.com", "curl -u etl:*** example.com"),
        ("create user a identified by 'hunter 2';", "create user a identified by ***;"),
        ("alter role a password 'hunter2'", "alter role a password ***"),
        ("连接失败，密码：hunter2", "连接失败，密码：***"),
        ("key " + "AKIA" + "A" * 16 + " is invalid", "key *** is invalid"),
        ("a -----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- b", "a *** b"),
    ],
)
def test_a_credential_is_masked_and_its_context_is_retained(text, expected):
    assert redact_text(text) == expected
    assert redact_text(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Access denied for user 'hm'@'10.0.0.1' (using password: YES)",
        'password authentication failed for user "hm"',
        "postgresql://hm@db:5432/ds: connection refused",
        "KeyError: 'DB_PASSWORD'",
        "InvalidTokenError: signature has expired",
        "ModuleNotFoundError: No module named 'secrets_backend'",
        "bypass=true at 12:30:00; mail ops@example.com",
        "mkdir -p /data && mysql --port=3306",
    ],
)
def test_text_without_a_credential_is_unchanged(text):
    assert redact_text(text) == text


def test_a_registered_secret_is_masked_in_plain_and_escaped_forms():
    register_secrets(["zq9 'é'/wv", "zq9w", "zq"])
    text = "a=zq9 'é'/wv b=zq9%20%27%C3%A9%27%2Fwv c=zq9 '\\xe9'/wv d=zq9w e=zq9word f=zq"
    assert redact_text(text) == "a=*** b=*** c=*** d=*** e=zq9word f=zq"
