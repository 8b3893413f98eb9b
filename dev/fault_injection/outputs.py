"""Collection of the store's bytes and the web server's responses, which the checker searches for secrets."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dev.fault_injection.process import ServeProcess
from dev.testing.servers import Postgres, execute_sql

_LIST_PATHS = ("/incidents", "/workflows?show=trouble", "/deadlines", "/silences")
_HISTORY_PATHS = ("/incidents?state=closed", "/workflows", "/digests")
_DETAIL_LINK = re.compile(r'(?:href|src)="(/(?:incidents/\w+|digests/\w+(?:/csv|/mail)?|workflow\?[^"#]+))"')


def dump_sqlite_store(path: Path) -> bytes:
    """Return the bytes of the database file and of its write-ahead log, which include deleted rows."""
    return _read_files(list(path.parent.glob(f"{path.name}*")))


def dump_postgres_store(server: Postgres, url: str) -> bytes:
    """Return each value of each table, and the tables' files. The files have deleted rows, but compress long values."""
    tables = execute_sql(url, "select oid::regclass from pg_class where relnamespace = 2200 and relkind = 'r'")
    values = [value for (table,) in tables for row in execute_sql(url, f"select * from {table}") for value in row]
    paths = execute_sql(url, "checkpoint", "select pg_relation_filepath(oid) from pg_class where oid >= 16384")
    files = _read_files([server.data_directory / path for (path,) in paths if path])
    return b"\n".join([files, *(value if isinstance(value, bytes) else str(value).encode() for value in values)])


def crawl_web_server(replica: ServeProcess, *, should_include_history: bool) -> Iterator[tuple[str, bytes]]:
    """Yield the output name and body of each list page, of the detail pages that it links to, and of their JSON."""
    paths = ["/", *_LIST_PATHS, *(_HISTORY_PATHS if should_include_history else ())]
    for path in paths:
        page = replica.fetch_content(path)
        yield "web pages", page
        if not path.endswith(("/csv", "/mail")):
            yield "API", replica.fetch_content("/api/v1" + ("/overview" if path == "/" else path))
        if not path.startswith("/workflow?"):  # it links to its neighbours and to views of itself
            links = dict.fromkeys(map(html.unescape, _DETAIL_LINK.findall(page.decode())))
            paths += [link for link in links if link not in paths]


def _read_files(paths: list[Path]) -> bytes:
    contents = []
    for path in paths:
        with suppress(FileNotFoundError):  # the server removed it
            contents.append(path.read_bytes())
    return b"\n".join(contents)
