"""Tests that the config examples in the docs load and that the links resolve."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from healthmon.config.loading import load_settings
from healthmon.config.settings import Settings, WorkflowMatcher

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The section of configuration.md for the keys under each top-level key.
SECTION_HEADINGS = {
    "core": "Core work",
    "depends_on": "Core work",
    "teams": "Teams",
    "alerts": "Alerts and maintenance",
    "maintenance": "Alerts and maintenance",
}


def find_config_examples():
    for page in PAGES:
        for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL), 1):
            # Other YAML blocks are Prometheus configs, Helm values or name maps.
            if set(re.findall(r"^(\w+):", block, re.MULTILINE)) & Settings.model_fields.keys():
                yield pytest.param(block, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("example", list(find_config_examples()))
def test_a_config_example_loads(example, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        url = "sqlite:///scheduler.db" if name == "SCHEDULER_URL" else "https://example.com/secret"
        monkeypatch.setenv(name, url if name.endswith("URL") else "s" * 32)
    if not re.search("^sources:", example, re.MULTILINE):
        example += "sources: [{name: main, url: 'sqlite:///scheduler.db'}]\n"
    (tmp_path / "healthmon.yaml").write_text(example)
    assert load_settings(tmp_path / "healthmon.yaml").sources


def list_models(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in list_models(argument)]


def list_settings(model, prefix=""):
    """Yield the dotted path of each key of `model`, at any depth, with the model that has the key."""
    for name, field in model.model_fields.items():
        path = prefix + (field.alias or name)
        yield path, model
        for nested_model in list_models(field.annotation):
            yield from list_settings(nested_model, f"{path}.")


def read_section(page, heading):
    """Return the section of docs/`page` whose heading matches the pattern `heading`."""
    sections = (ROOT / "docs" / page).read_text().split("\n## ")[1:]
    return "".join(section for section in sections if re.search(heading, section.partition("\n")[0], re.IGNORECASE))


def read_reference(path, model):
    """Return the part of the manual that must describe the nested key `path` of `model`."""
    top_level_key, key = path.split(".")[0], path.split(".")[-1]
    if issubclass(model, WorkflowMatcher) and key in WorkflowMatcher.model_fields:
        return read_section("configuration.md", "Matching workflows")
    if path.startswith("channels.success."):
        return read_section("channels.md", "Webhook")
    if top_level_key == "channels":
        (channel_type,) = get_args(model.model_fields["type"].annotation)
        heading = {"email": "E-mail", "apprise": "Slack"}.get(channel_type, channel_type)
        introduction = (ROOT / "docs" / "channels.md").read_text().partition("\n## ")[0]
        return introduction if key == "type" else read_section("channels.md", f"every channel|{heading}")
    if top_level_key == "falcon":
        return (ROOT / "docs" / "falcon.md").read_text()
    if top_level_key == "sources":
        pages = [ROOT / "docs" / "schedulers" / name for name in ("sql.md", "cron.md")]
        return read_section("configuration.md", "Sources") + "".join(page.read_text() for page in pages)
    if heading := SECTION_HEADINGS.get(top_level_key):
        return read_section("configuration.md", heading)
    return "".join(
        re.findall(rf"^\| `{top_level_key}` .*", read_section("configuration.md", "Top level"), re.MULTILINE)
    )


def is_documented(path, model):
    """Return whether the manual has the key in a code span or, for a nested key, in an example of its own section."""
    if "." not in path:
        return f"`{path}`" in (ROOT / "docs" / "configuration.md").read_text()
    key = path.rpartition(".")[2]
    return re.search(rf"`{key}`|(?:^ *|[{{`]|, ){key}:", read_reference(path, model), re.MULTILINE) is not None


def test_every_setting_is_documented():
    settings = list(list_settings(Settings))
    assert {"teams.escalate.after", "channels.routing_key", "maintenance.from"} <= {path for path, _ in settings}
    assert [f"{path} ({model.__name__})" for path, model in settings if not is_documented(path, model)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_page.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
