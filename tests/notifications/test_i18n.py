"""Tests of the gettext catalogs and the message formatter."""

import os
import re
import shutil
import subprocess
import sys
from datetime import UTC

import pytest

from dev.generators.catalogs import LOCALES_DIRECTORY, extract_messages, read_catalog
from healthmon.locales import LANGUAGES, SOURCE_LANGUAGE
from healthmon.notifications.i18n import MessageFormatter
from tests.support.alert_harness import AlertHarness, parse_test_time

TRANSLATED_LANGUAGES = [language for language in LANGUAGES if language != SOURCE_LANGUAGE]
PLACEHOLDER_PATTERN = re.compile(r"%\(\w+\)[sd]|%%|%")


@pytest.fixture(scope="module")
def source_messages():
    return [message for message in extract_messages() if message.id]


def list_forms(text):
    return [text] if isinstance(text, str) else list(text)


def run_python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options)


@pytest.mark.parametrize("language", TRANSLATED_LANGUAGES)
def test_a_catalog_has_exactly_the_messages_of_the_source(source_messages, language):
    catalog = read_catalog(LOCALES_DIRECTORY / f"{language}.po")
    actual = {(message.context, message.id) for message in catalog if message.id}
    expected = {(message.context, message.id) for message in source_messages}
    assert actual == expected, "run `python -m dev.generators.catalogs`"


@pytest.mark.parametrize("language", TRANSLATED_LANGUAGES)
def test_every_plural_form_has_a_translation_with_the_placeholders_of_the_source(language):
    catalog = read_catalog(LOCALES_DIRECTORY / f"{language}.po")
    for message in (message for message in catalog if message.id):
        translations = list_forms(message.string)
        assert all(translations) and not message.fuzzy, f"{message.id!r} is untranslated or fuzzy"
        assert len(translations) == (catalog.num_plurals if message.pluralizable else 1), message.id
        placeholders = [
            set(PLACEHOLDER_PATTERN.findall(text)) - {"%%"} for text in list_forms(message.id) + translations
        ]
        assert all(names == placeholders[0] and "%" not in names for names in placeholders), message.id


@pytest.mark.parametrize(
    ("language", "count", "expected"),
    [
        ("en", 1, "Holds up 1 other workflow: a"),
        ("en", 2, "Holds up 2 other workflows: a"),
        ("zh", 1, "另有 1 个工作流受影响：a"),
        ("zh", 2, "另有 2 个工作流受影响：a"),
    ],
)
def test_the_count_selects_the_plural_form(language, count, expected):
    message_ids = "Holds up %(count)d other workflow: %(names)s", "Holds up %(count)d other workflows: %(names)s"
    assert MessageFormatter(language, UTC).format_plural(*message_ids, count, names="a") == expected


@pytest.mark.parametrize("name", ["%(task)s 100% {task} {{ 1 }}", "Failure rate"])
@pytest.mark.parametrize(("language", "title_suffix"), [("en", " failed at task load"), ("zh", " 在任务 load 失败")])
def test_a_workflow_name_is_neither_interpolated_nor_translated(name, language, title_suffix):
    harness = AlertHarness(parse_test_time("8:00"), poll="10m", language=language)
    harness.add_workflow(name, core=True)
    harness.add_run(name, parse_test_time("8:10"), state="failed")
    harness.run_until(parse_test_time("9:10"))
    (page,), (digest,) = harness.list_messages("page"), harness.list_messages("digest")
    assert page.title == name + title_suffix
    assert page.title in digest.text and page.title in digest.html


def test_english_messages_do_not_import_babel():
    code = """
import sys
import healthmon.cli.app, healthmon.cli.check, healthmon.notifications.digest
from healthmon.notifications.i18n import MessageFormatter
for language in "en", "zh":
    MessageFormatter(language, None).join_names(["a", "b"], 1)
    print("babel" in sys.modules)
"""
    assert run_python(code).split() == ["False", "True"]


def test_one_new_catalog_file_adds_a_language_with_its_plural_rules(tmp_path):
    for package in "healthmon", "dev":
        shutil.copytree(
            LOCALES_DIRECTORY.parent.parent / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    run_python(
        """
from dev.generators.catalogs import *
update_catalogs(["pl"])
catalog = read_catalog(LOCALES_DIRECTORY / "pl.po")
catalog["%(names)s and %(count)d more"].string = ("one", "few", "many")
write_catalog(LOCALES_DIRECTORY / "pl.po", catalog)
""",
        **options,
    )
    code = """
from healthmon.config.settings import Team
from healthmon.notifications.i18n import MessageFormatter
formatter = MessageFormatter(Team(name="ops", language="pl").language, None)
print(*(formatter.join_names(["a"] * count, 0) for count in (1, 3, 5)))
"""
    assert run_python(code, **options).split() == ["one", "few", "many"]
