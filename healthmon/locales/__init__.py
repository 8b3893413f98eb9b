"""The gettext catalogs: one `LANGUAGE.po` file for each language except English, whose texts are the message ids."""

from functools import cache
from gettext import GNUTranslations, NullTranslations
from importlib.resources import files
from io import BytesIO

SOURCE_LANGUAGE = "en"
LANGUAGES = [
    SOURCE_LANGUAGE,
    *sorted(file.name.removesuffix(".po") for file in files(__name__).iterdir() if file.name.endswith(".po")),
]


def mark_message(message_id: str) -> str:
    """Return `message_id` unchanged. The call marks a literal for extraction when it is translated elsewhere."""
    return message_id


@cache
def load_translations(language: str) -> NullTranslations:
    """Return the translations of `language`, compiled in memory so that an installation needs no build step."""
    if language == SOURCE_LANGUAGE:
        return NullTranslations()
    from babel.messages import mofile, pofile  # imported here, so that English does not pay for it

    compiled = BytesIO()
    mofile.write_mo(compiled, pofile.read_po(BytesIO(files(__name__).joinpath(f"{language}.po").read_bytes())))
    return GNUTranslations(BytesIO(compiled.getvalue()))
