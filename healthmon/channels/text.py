"""Functions that join a message's title and text, and truncate text to a channel's size limit."""

from bisect import bisect_right
from collections.abc import Callable

from healthmon.locales import load_translations
from healthmon.model.messages import Message


def join_title_and_text(message: Message) -> str:
    """Return the title and text of `message` as one string, for channels that have a single text field."""
    return message.text if message.text.startswith(message.title) else f"{message.title}\n{message.text}".rstrip()


def collapse_to_single_line(text: str, max_length: int) -> str:
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def count_utf8_bytes(text: str) -> int:
    return len(text.encode())


def truncate_text(
    text: str, max_size: int, language: str, measure_size: Callable[[str], int] = count_utf8_bytes
) -> str:
    """Truncate `text` so that `measure_size` is at most `max_size`, including a note with the omitted line count."""
    if measure_size(text) <= max_size:
        return text
    note = "\n" + load_translations(language).gettext("… Too long for this channel. Lines left out: %(count)d.")
    longest_note = note % {"count": text.count("\n") + 1}
    end = bisect_right(
        range(1, min(len(text), max_size)), max_size, key=lambda end: measure_size(text[:end] + longest_note)
    )
    # Truncate at a line boundary, to avoid a partial name or link, unless that discards half of the text or more.
    if (line_end := text.rfind("\n", 0, end + 1)) > end // 2:
        end = line_end
    return text[:end] + note % {"count": text[end:].strip("\n").count("\n") + 1}
