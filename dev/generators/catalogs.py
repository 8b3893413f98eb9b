"""Update the catalogs in `healthmon/locales/` from the source: `python -m dev.generators.catalogs [NEW_LANGUAGE]`."""

import sys
from pathlib import Path

from babel.messages import Catalog, extract, pofile

from healthmon import locales

LOCALES_DIRECTORY = Path(locales.__file__).parent
_EXTRACTORS = [("**.py", "python"), ("**/templates/**.html", "jinja2"), ("**/templates/**.txt", "jinja2")]
# Without `silent`, Jinja2's extractor skips a template that has a syntax error.
_EXTRACTOR_OPTIONS = {"**/templates/**": {"newstyle_gettext": "true", "silent": "false"}}
# The name of each function that takes message ids, and the positions of those arguments.
_KEYWORDS = {**extract.DEFAULT_KEYWORDS, "format_message": (1,), "format_plural": (1, 2), "mark_message": (1,)}


def extract_messages() -> Catalog:
    """Return a catalog, without translations, of every message in the package's modules and templates."""
    template = Catalog()
    for _, _, message_id, comments, context in extract.extract_from_dir(
        LOCALES_DIRECTORY.parent, _EXTRACTORS, _EXTRACTOR_OPTIONS, _KEYWORDS, comment_tags=["Translators:"]
    ):
        template.add(message_id, auto_comments=comments, context=context)
    return template


def read_catalog(path: Path) -> Catalog:
    with path.open("rb") as file:
        return pofile.read_po(file, abort_invalid=True)


def write_catalog(path: Path, catalog: Catalog) -> None:
    """Write `catalog` sorted by message id and without line numbers, so that unrelated changes do not conflict."""
    with path.open("wb") as file:
        pofile.write_po(file, catalog, width=0, no_location=True, sort_output=True, ignore_obsolete=True)


def update_catalogs(new_languages: list[str]) -> None:
    """Create a catalog for each of `new_languages`. In every catalog, add new messages and remove unused ones."""
    for language in set(new_languages) - set(locales.LANGUAGES):
        catalog = Catalog(language, header_comment="# A translation of healthmon.", project="healthmon", fuzzy=False)
        write_catalog(LOCALES_DIRECTORY / f"{language}.po", catalog)
    template = extract_messages()
    for path in sorted(LOCALES_DIRECTORY.glob("*.po")):
        catalog = read_catalog(path)
        catalog.update(template, update_creation_date=False)
        write_catalog(path, catalog)


if __name__ == "__main__":
    update_catalogs(sys.argv[1:])
