"""Discovery and reading of the crontab files that the cron daemon reads."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from healthmon.errors import SourceError
from healthmon.sources.cron.crontab import Crontab, parse_crontab

DEFAULT_CRONTAB_PATHS = tuple(map(Path, ["/etc/crontab", "/etc/cron.d", "/var/spool/cron/crontabs", "/var/spool/cron"]))
MAX_CRONTAB_BYTES = 1_000_000

_BACKUP_FILE_PATTERN = re.compile(r"^[.#]|~$|\.(rpm(save|orig|new)|dpkg-\w+|ucf-\w+|swp)$|^tmp\.")


@dataclass(frozen=True)
class CrontabFile:
    path: Path  # for display and comparison; see `_escape_path`
    modified_at: float
    user: str  # the owner of a per-user crontab, derived from its path; otherwise empty
    is_ignored: bool  # the daemon skips the file because of its name
    digest: bytes  # stored instead of the text, which can contain passwords
    content: Crontab


def detect_daemon() -> str:
    # cronie and BusyBox install `crond`.
    return "debian" if Path("/usr/sbin/cron").exists() and not Path("/usr/sbin/crond").exists() else "cronie"


def read_crontabs(
    search_paths: Sequence[Path] | None, daemon: str, warnings: list[str], previous_files: Sequence[CrontabFile]
) -> list[CrontabFile]:
    """Read the crontabs in `search_paths`, or in `DEFAULT_CRONTAB_PATHS` if it is None.

    Raise SourceError if a configured path is unreadable, but skip an unreadable default path. A file whose text is the
    same as in `previous_files` is not parsed again.
    """
    cached = {file.path: file for file in previous_files}
    files: dict[Path, CrontabFile] = {}

    def handle_read_error(path: Path, error: OSError) -> None:
        message = (
            f"cannot read {_escape_path(path)}: {error.strerror}; "
            "correct the file, or set `crontabs` to the files to read"
        )
        if search_paths is not None:
            raise SourceError(message) from None
        if not isinstance(error, FileNotFoundError):
            warnings.append(message)

    for search_path in DEFAULT_CRONTAB_PATHS if search_paths is None else search_paths:
        try:
            paths = list(_expand_path(search_path))
        except OSError as error:
            handle_read_error(search_path, error)
            continue
        for path in paths:
            try:
                files[path] = _read_crontab(path, daemon, cached.get(_escape_path(path)))
            except OSError as error:
                handle_read_error(path, error)
    return list(files.values())


def _escape_path(path: Path) -> Path:
    """Return `path` with an escape sequence for each byte that is not UTF-8, so that it can be stored and printed."""
    return Path(os.fsencode(path).decode(errors="backslashreplace"))


def _expand_path(search_path: Path) -> Iterator[Path]:
    if re.search(r"[*?[]", str(search_path)) and not search_path.exists():
        candidates = list(map(Path, glob(str(search_path))))  # noqa: PTH207 - Path.glob takes no absolute pattern
    elif search_path.is_dir():
        candidates = list(search_path.iterdir())
    else:
        yield search_path
        return
    yield from (path for path in sorted(candidates) if path.is_file() and not _BACKUP_FILE_PATTERN.search(path.name))


def _read_crontab(path: Path, daemon: str, cached: CrontabFile | None) -> CrontabFile:
    status = path.stat()
    if not path.is_file() or status.st_size > MAX_CRONTAB_BYTES:
        actual = f"{status.st_size:,} bytes" if path.is_file() else "another file type"
        raise OSError(0, f"expected a regular file of at most {MAX_CRONTAB_BYTES:,} bytes, got {actual}")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise OSError(0, "the file contains a NUL byte; expected UTF-8 text")
    is_drop_in = path.parent.name == "cron.d"
    is_system = is_drop_in or path.parts[-2:] == ("etc", "crontab")
    digest = hashlib.sha256(text.encode()).digest()
    return CrontabFile(
        _escape_path(path),
        status.st_mtime,
        user=_escape_path(path).name if "/spool/cron/" in str(path) else "",
        is_ignored=is_drop_in and daemon == "debian" and not re.fullmatch(r"[A-Za-z0-9_-]+", path.name),
        digest=digest,
        content=cached.content if cached and cached.digest == digest else parse_crontab(text, is_system=is_system),
    )
