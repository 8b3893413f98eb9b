"""Output functions: results go to standard output, and logs and progress go to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from healthmon.analysis.source_reader import ProgressCallback
from healthmon.cli.streams import get_unfiltered_stream
from healthmon.utils.redaction import redact_text
from healthmon.utils.text import escape_json_text, sanitize_line

_PROGRESS_DELAY_SECONDS = 2.0


def create_console() -> Console:
    """Return a console with markup disabled, since names come from a scheduler. Piped output is 100 columns wide."""
    width = None if sys.stdout.isatty() else 100
    return Console(file=get_unfiltered_stream(sys.stdout), markup=False, emoji=False, highlight=False, width=width)


def print_json(document: object) -> None:
    content = msgspec.json.format(msgspec.json.encode(document))
    if sys.stdout.isatty():  # JSON requires escapes only for the characters below U+0020
        content = escape_json_text(content.decode()).encode()
    sys.stdout.buffer.write(content + b"\n")


def print_warning(text: str) -> None:
    print(f"healthmon: {sanitize_line(text, 1000)}", file=sys.stderr)


class RedactingFormatter(logging.Formatter):
    """Redacts the traceback of a log record, and the message of one that a library logged.

    healthmon's own messages quote only text that was redacted when it was read.
    """

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return redact_text(text) if record.exc_info or not record.name.startswith("healthmon") else text


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    # These would log every timer, every migration, and each request's URL with its secret.
    for name in "apscheduler", "alembic", "httpx", "httpcore", "uvicorn", "apprise":
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress on standard error.

    On a terminal it draws bars. Otherwise it prints periodic lines, starting after `_PROGRESS_DELAY_SECONDS`.
    """
    if not sys.stderr.isatty():
        delay_start = time.monotonic()

        def log_progress(description: str, fraction: float) -> None:
            nonlocal delay_start
            if fraction < 1 and time.monotonic() - delay_start > _PROGRESS_DELAY_SECONDS:
                delay_start = time.monotonic() + _PROGRESS_DELAY_SECONDS
                print(f"{description}: {fraction:.0%}", file=sys.stderr)

        yield log_progress
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Bars(*columns, console=Console(file=get_unfiltered_stream(sys.stderr)), transient=True) as bars:
        task_ids: dict[str, TaskID] = {}

        def update_bar(description: str, fraction: float) -> None:
            if description not in task_ids:
                task_ids[description] = bars.add_task(description, total=1.0)
            bars.update(task_ids[description], completed=fraction)

        yield update_bar
