"""Tests of config loading and its error messages."""

import os
from datetime import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dev.testing.servers import execute_sql
from healthmon.config.loading import MAX_CONFIG_BYTES, build_settings_for_url, load_settings
from healthmon.db.urls import parse_database_url
from healthmon.errors import UsageError

SOURCE_YAML = "sources: [{name: main, url: 'postgresql://monitor:hunter2@db/ds'}]\n"
CHANNEL_YAML = "channels: {oncall: {type: webhook, url: 'http://127.0.0.1/hunter2'}}\n"


@pytest.fixture
def config_loader(tmp_path):
    def load_config(content):
        path = tmp_path / "healthmon.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path)

    return load_config


@pytest.fixture
def error_loader(config_loader, tmp_path):
    def get_error_message(content):
        with pytest.raises(UsageError) as raised:
            config_loader(content)
        text = str(raised.value)
        assert raised.value.exit_status == 2
        assert "\n" not in text
        assert "hunter2" not in text
        return text.removeprefix(f"{tmp_path}/healthmon.yaml:")

    return get_error_message


def test_unquoted_scalars_are_parsed_by_the_type_of_their_setting(config_loader):
    settings = config_loader(
        SOURCE_YAML + "poll: 30\ndigest:\n  at: 9:00\ncore:\n  - workflow: 2024\n    done_by: 18:30\n"
        "  - {project: [010, no, 1.10, 1e3, 2024-01-01, 'null']}\n"
    )
    assert (settings.poll, settings.digest.at) == (30, time(9))
    assert (settings.core[0].workflow, settings.core[0].done_by) == (("2024",), time(18, 30))
    assert settings.core[1].project == ("010", "no", "1.10", "1e3", "2024-01-01", "null")


def test_a_single_channel_is_coerced_to_a_list(config_loader):
    assert config_loader(SOURCE_YAML + CHANNEL_YAML + "teams:\n  - name: data\n    page: oncall\n").teams[0].page == (
        "oncall",
    )


@pytest.mark.parametrize("flag", ["no", "false", "False", "off"])
def test_a_boolean_accepts_the_common_spellings(config_loader, flag):
    assert config_loader(f"sources: {{name: old, url: 'mysql://db/ds', page: {flag}}}").sources[0].page is False


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_with_a_bom_and_crlf_line_endings_loads_the_same_settings(config_loader, encoding):
    text = SOURCE_YAML + "core:\n  - project: 交易\n  - {workflow: 日报, owner: }\n"
    assert config_loader(text.replace("\n", "\r\n").encode(encoding)) == config_loader(text)
    assert config_loader(text).core[0].project == ("交易",)


@pytest.mark.parametrize("empty", ["", "''", "~", "null"])
def test_an_empty_value_is_treated_as_omitted(config_loader, empty):
    assert config_loader(
        f"{SOURCE_YAML}poll: {empty}\ncore: {empty}\ndigest:\n  at: {empty}\nteams:\n  - {empty}\n"
    ) == config_loader(SOURCE_YAML)


def test_an_empty_core_rule_does_not_match_every_workflow(config_loader):
    assert config_loader(SOURCE_YAML + "core:\n  - workflow:\n").core == config_loader(SOURCE_YAML).core
    assert config_loader(SOURCE_YAML + "core: []").core == ()


def test_anchors_and_merge_keys_are_resolved_and_explicit_keys_take_precedence(config_loader):
    settings = config_loader(
        "sources:\n  - &a {name: a, url: 'mysql://db/a', grace: 5m, ui: x}\n  - &b {name: b, url: 'mysql://db/b'}\n"
        "  - name: c\n    <<: [*b, *a]\n    ui:\n"
    )
    merged_source = settings.sources[2]
    assert (merged_source.name, merged_source.url, merged_source.grace, merged_source.ui) == (
        "c",
        "mysql://db/b",
        300,
        "",
    )


@pytest.mark.parametrize("password", ["p@ss", "a/b", "100%", "%40", "a b+c:d?e#f", "密码", "${OTHER}"])
def test_a_password_from_a_variable_is_preserved_in_the_url(config_loader, monkeypatch, password):
    monkeypatch.setattr(os, "environ", {"WHO": "me@corp", "PW": password, "AT": "db:5433"})
    url = parse_database_url(
        config_loader("sources:\n  name: a\n  url: postgresql://${WHO}:${PW}@${AT}/ds").sources[0].url
    )
    assert (url.username, url.password, url.host, url.port) == ("me@corp", password, "db", 5433)


def test_a_password_with_punctuation_from_a_variable_connects(config_loader, monkeypatch, postgres):
    postgres.execute("create user punctuated password 'p@ss/50%'")
    monkeypatch.setenv("PW", "p@ss/50%")
    settings = config_loader(
        f"sources:\n  name: a\n  url: postgres://punctuated:${{PW}}@127.0.0.1:{postgres.port}/postgres"
    )
    assert execute_sql(parse_database_url(settings.sources[0].url), "select current_user") == [("punctuated",)]


def test_a_whole_url_in_one_variable_is_not_percent_encoded(config_loader, monkeypatch):
    monkeypatch.setenv("URL", "mysql://me:p%40ss@db/ds")
    assert config_loader("sources:\n  name: a\n  url: ${URL}").sources[0].url == "mysql://me:p%40ss@db/ds"


def test_a_doubled_dollar_escapes_and_comments_are_not_substituted(config_loader):
    assert config_loader(SOURCE_YAML + "core:\n  workflow: a$${B}$c$$d  # ${UNSET}").core[0].workflow == ("a${B}$c$$d",)


def test_an_empty_token_variable_is_an_error(error_loader, monkeypatch):
    monkeypatch.setenv("TOKEN", "")
    assert error_loader(SOURCE_YAML + "token: ${TOKEN}").startswith("2: token: ")


def test_an_invalid_value_from_a_variable_is_redacted_in_the_error(error_loader, monkeypatch):
    monkeypatch.setenv("PW", "hunter2")
    assert error_loader(SOURCE_YAML + "poll: ${PW}").startswith("2: poll: <redacted> is not a duration")


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg2"])
def test_a_url_with_the_schedulers_own_scheme_connects(config_loader, postgres, scheme):
    settings = config_loader(f"sources:\n  name: a\n  url: {scheme}://postgres@127.0.0.1:{postgres.port}/postgres")
    assert execute_sql(parse_database_url(settings.sources[0].url), "select 1") == [(1,)]


def test_relative_paths_are_resolved_against_the_config_directory(tmp_path, monkeypatch):
    directory = tmp_path / "50% a?b"
    directory.mkdir()
    (directory / "c.yaml").write_text(
        "sources: [{name: a, url: 'sqlite:///a.db'}, {name: b, url: 'sqlite:////srv/b.db'}]"
    )
    monkeypatch.chdir(tmp_path)
    settings = load_settings(Path(directory.name, "c.yaml"))
    files = [parse_database_url(url).database for url in (settings.store, *(s.url for s in settings.sources))]
    assert files == [f"{directory}/healthmon.db", f"{directory}/a.db", "/srv/b.db"]


def test_a_cron_source_needs_no_url_and_its_paths_are_resolved_against_the_config_directory(config_loader, tmp_path):
    [source] = config_loader("sources: {name: host, kind: cron, spool: spool, crontabs: [tabs/etl, /srv/tab]}").sources
    assert [str(path) for path in (source.spool, *source.crontabs)] == [
        f"{tmp_path}/spool",
        f"{tmp_path}/tabs/etl",
        "/srv/tab",
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "1: sources: this key is required"),
        ("just text", "1: expected `key: value` entries"),
        ("sources: []", "1: sources: expected at least 1 entry"),
        ("soruces: [{name: a}]", "1: soruces: unknown key; did you mean sources?"),
        ("sources:\n  - name: a\n    uri: x", "3: sources[0].uri: unknown key; did you mean url?"),
        ("sources:\n  nam: a", "2: sources.nam: unknown key; did you mean name?"),
        ("sources:\n  - name: a", "2: sources[0].url: this key is required, unless the source has `kind: cron`"),
        (
            "sources:\n  - name: a\n    kind: Airfow",
            "3: sources[0].kind: unknown value 'Airfow'; did you mean airflow?",
        ),
        (
            "sources:\n  - name: a\n    url: jdbc:h2:mem:ds;PASSWORD=hunter2",
            "3: sources[0].url: unsupported JDBC URL; expected jdbc:postgresql://",
        ),
        ("sources:\n  name: a\n  url: mysql://me:p@hunter2@db/ds", "3: sources.url: the password seems to contain @"),
        ("sources: {name: a, page: maybe}", "1: sources.page: expected true or false, got 'maybe'"),
        ("sources: {name: a, page: 'x://me:hunter2@db'}", "1: sources.page: expected true or false, got <redacted>"),
        ("sources: {name: a, kind: {password: hunter2}}", "1: sources.kind: unknown value of type dict; expected"),
        (SOURCE_YAML + "poll: 0s", "2: poll: expected a value greater than 0, got '0s'"),
        (SOURCE_YAML + "poll: 1s\npoll: 2s", "3: poll: duplicate key, first set on line 2"),
        (SOURCE_YAML + "digest:\n\tat: hunter2", "3: invalid tab character in YAML"),
        (SOURCE_YAML + "poll：30\nwindow: 1d", "3: this or the previous line has a non-breaking or full-width"),
        (SOURCE_YAML + "poll: " + "x" * 100, "2: poll: <redacted> is not a duration"),
        (SOURCE_YAML + "token: ${HEALTHMON_UNSET}", "2: token: the environment variable HEALTHMON_UNSET is not set"),
        (SOURCE_YAML + "token: ${A:-hunter2}", "2: token: invalid variable reference; expected ${NAME}"),
        (SOURCE_YAML + "token: hunter2", "2: token: expected at least 16 characters"),
        (SOURCE_YAML + "token: *hunter2", "2: token: the alias has no preceding anchor; quote"),
        (SOURCE_YAML + "token: !hunter2", "2: token: YAML tags are not supported"),
        (SOURCE_YAML + "token: 'hunter2\n\n", "4: invalid YAML at column 1, in the node that starts on line 2"),
        (SOURCE_YAML + "token:hunter2: x", "2: …: unknown key"),
        (SOURCE_YAML + "core: {workflow: a, hunter2}", "2: core: an entry in { } is not `key: value`"),
        (SOURCE_YAML + "core: &a [*a]", "2: core[0]: the alias has no preceding anchor"),
        (SOURCE_YAML + "digest: {<<: text}", "2: digest: only mappings can be merged"),
        (SOURCE_YAML + "digest:\n  at: 25:00", "3: digest.at: '25:00' is not a time of day"),
        (SOURCE_YAML + "maintenance:\n  - form: 1:00", "3: maintenance[0].form: unknown key; did you mean from?"),
        (SOURCE_YAML + "---\npoll: 1s", "3: found a second YAML document, expected one"),
        (SOURCE_YAML + "channels:\n  a:\n    type: emial", "3: channels.a: unknown 'type'; did you mean email?"),
        (
            SOURCE_YAML + "channels:\n  a:\n    type: email\n    hots: x",
            "5: channels.a.hots: unknown key; did you mean host?",
        ),
        (
            SOURCE_YAML + CHANNEL_YAML + "teams:\n  - name: a\n    page: pager",
            "5: teams: a uses the undefined channel 'pager'; expected",
        ),
        (SOURCE_YAML.encode() + "core: {project: 交易}".encode("gbk"), " invalid file encoding; expected UTF-8"),
    ],
)
def test_a_config_error_is_one_line_with_its_location_and_cause(error_loader, content, expected):
    assert error_loader(content).startswith(expected)


def test_the_error_for_a_missing_file_contains_its_path(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.yaml: No such file"):
        load_settings(tmp_path / "absent.yaml")


def test_files_that_exceed_the_size_or_depth_limits_are_rejected(error_loader):
    assert "exceeds 300,000 bytes" in error_loader("#" * (MAX_CONFIG_BYTES + 1))
    assert "expected at most 20 levels" in error_loader("core: " + "[" * 200)
    nested_aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    assert "with aliases expanded" in error_loader("a0: &a0 x\n" + nested_aliases)
    chain = "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30))
    assert "expected at most 20 levels" in error_loader("a0: &a0 x\n" + chain)


YAML_TOKENS = [
    "core",
    "teams",
    "channels",
    "type",
    "poll",
    "match",
    "name",
    "<<",
    "&a ",
    "*a",
    "!!str ",
    "%YAML 1.",
    "\\U",
    "9",
]


@given(
    st.lists(st.sampled_from([*YAML_TOKENS, ": ", "\n", "  ", "- ", "? ", "${", *"[]{},'\"|#\t"]) | st.text(max_size=2))
)
def test_arbitrary_text_loads_or_raises_a_one_line_usage_error(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "arbitrary.yaml"
    path.write_text(SOURCE_YAML + "".join(tokens))
    try:
        assert load_settings(path).sources[0].name == "main"
    except UsageError as error:
        assert len(str(error).splitlines()) == 1
        assert "hunter2" not in str(error)


@pytest.mark.parametrize(
    ("url", "name"), [("mysql://me:pw@db/xxl_job", "xxl_job"), ("sqlite:///a/airflow.db", "airflow")]
)
def test_a_bare_url_gives_one_source_named_after_its_database(url, name):
    [source] = build_settings_for_url(url, "+08:00").sources
    assert (source.name, source.url, source.timezone) == (name, url, "+08:00")


@pytest.mark.parametrize(
    ("url", "zone", "expected_error"), [("db", None, "invalid database URL"), ("mysql://db/a", "Mars", "time zone")]
)
def test_an_invalid_url_or_zone_on_the_command_line_is_a_usage_error(url, zone, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        build_settings_for_url(url, zone)


def test_a_jdbc_url_supplies_the_credentials_and_the_default_time_zone(config_loader, monkeypatch):
    monkeypatch.setenv("PW", "a&b=c+d@e%")
    url = "jdbc:mysql://db:3306/ds?serverTimezone=Asia/Shanghai&user=hm&password=${PW}"
    first, second = config_loader(
        f"sources: [{{name: a, url: '{url}'}}, {{name: b, url: '{url}', timezone: UTC}}]"
    ).sources
    parsed = parse_database_url(first.url)
    assert (parsed.username, parsed.password) == ("hm", "a&b=c+d@e%")
    assert (first.timezone, second.timezone) == ("Asia/Shanghai", "UTC")


def test_one_variable_may_hold_the_user_name_and_the_password(config_loader, monkeypatch):
    monkeypatch.setenv("CREDENTIALS", "hm:a:b@c")
    url = parse_database_url(config_loader("sources:\n  name: a\n  url: mysql://${CREDENTIALS}@db/ds").sources[0].url)
    assert (url.username, url.password) == ("hm", "a:b@c")
