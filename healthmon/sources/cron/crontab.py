"""The parser that finds the wrapped jobs in one crontab's text.

Commands can contain passwords, so none is stored or quoted.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from string import Template

from healthmon.wrap import MAX_NAME_LENGTH, SPOOL_VARIABLE, WrapArguments, parse_arguments

_MAX_COMMAND_LENGTH = 10_000  # cron's own limit is about 1,000 characters
_VARIABLE = re.compile(r"""["']?([A-Za-z_]\w*)["']?\s*=\s*(.*)""")
# cronie accepts a leading `-`, which disables logging for the line.
_ENTRY = re.compile(r"-?(@\w+|[\d*~]\S*(?:\s+\S+){4})\s+(.+)")
_ANNOTATION = re.compile(r"(?:^|\s)#\s*healthmon:(.*)", re.IGNORECASE)
_COMMAND_BEFORE_STDIN = re.compile(r"(?:\\.|[^%])*")
_GUARD_TOKENS = frozenset({"[", "[[", "test", "if", "||", "sleep"})
# These change or control the shell itself, so they cannot be executed as a program.
_SHELL_COMMAND = re.compile(r"cd|pushd|\.|source|export|set|unset|umask|ulimit|eval|exec|if|for|while|[({]|\w+=.*")
_COMMAND_WORD = re.compile(r"(?!(fi|else|done)$)[A-Za-z_./~$].*")
_USER_SWITCH_COMMANDS = frozenset({"su", "sudo", "runuser", "setpriv", "gosu", "docker", "podman"})


@dataclass(frozen=True)
class CrontabEntry:
    name: str
    line_number: int
    is_active: bool  # not commented out
    expression: str | None  # None without a time schedule: @reboot, or a later job in a command chain
    is_guarded: bool  # preceded by a condition or a sleep
    user: str  # from a system crontab's user field
    has_user_switch: bool
    cron_tz: str
    spool: str | None
    annotations: tuple[str, ...]


@dataclass
class Crontab:
    entries: list[CrontabEntry] = field(default_factory=list)
    errors: list[tuple[int, str]] = field(default_factory=list)  # (line number, message)


def parse_crontab(text: str, *, is_system: bool) -> Crontab:
    """Parse the wrapped jobs in `text`. If `is_system`, each line has a user field before its command."""
    crontab = Crontab()
    variables: dict[str, str] = {}
    annotations: list[str] = []
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = raw_line.strip()
        is_active = not line.startswith("#")
        if annotation := _ANNOTATION.search(line):
            annotations += annotation[1].replace(",", " ").split()
        if variable := _VARIABLE.fullmatch(line):
            variables[variable[1]] = variable[2].strip("\"'")
        elif fields := _ENTRY.fullmatch(line.lstrip("# \t")):
            parsed = _parse_line(line_number, fields[1], fields[2], is_active, is_system, variables, tuple(annotations))
            crontab.entries += parsed.entries
            if is_active:
                crontab.errors += parsed.errors
            if is_active or parsed.entries:
                annotations = []
        elif is_active and line:
            if re.search(r"healthmon\s+wrap", line):
                crontab.errors.append(
                    (line_number, "invalid crontab line; expected five time fields before the command")
                )
            annotations = []
    return crontab


def _parse_line(
    line_number: int,
    time_fields: str,
    remainder: str,
    is_active: bool,
    is_system: bool,
    variables: dict[str, str],
    annotations: tuple[str, ...],
) -> Crontab:
    parsed = Crontab()

    def add_error(message: str) -> None:
        parsed.errors.append((line_number, message))

    command = _COMMAND_BEFORE_STDIN.findall(remainder[:_MAX_COMMAND_LENGTH])[0]
    words = list(
        _split_shell_words(Template(command.replace(r"\%", "%")).safe_substitute(variables)[:_MAX_COMMAND_LENGTH])
    )
    for index, word in enumerate(words):
        if word != "wrap" or not index or not _is_healthmon(words[index - 1]):
            continue
        try:
            wrap_arguments = _parse_wrap_arguments(words[index + 1 :])
        except ValueError as error:
            add_error(f"healthmon wrap: {error}")
            continue
        if command_error := _find_command_error(wrap_arguments.command):
            add_error(f"job {wrap_arguments.name!r}: {command_error}; expected `-- sh -c '...'` with the whole command")
        preceding_words = {word.rpartition("/")[2] for word in words[:index]}
        if is_system and index == 1:
            add_error("the user field is missing; a system crontab expects it between the time fields and the command")
        entry = CrontabEntry(
            name=wrap_arguments.name,
            line_number=line_number,
            is_active=is_active,
            expression=None if time_fields == "@reboot" or parsed.entries else " ".join(time_fields.split()),
            is_guarded=bool(preceding_words & _GUARD_TOKENS),
            user=words[0] if is_system and index > 1 else "",
            has_user_switch=bool(preceding_words & _USER_SWITCH_COMMANDS),
            cron_tz=variables.get("CRON_TZ", ""),
            spool=wrap_arguments.spool or variables.get(SPOOL_VARIABLE),
            annotations=annotations,
        )
        parsed.entries.append(entry)
    if parsed.entries and re.search(r"""\+["']?$""", command) and command != remainder:
        add_error(r"an unescaped % in the date format ends the command; expected \%")
    if (
        not parsed.entries
        and not parsed.errors
        and (annotations or re.search(r"healthmon\s+wrap\b", f"{time_fields} {command}"))
    ):
        add_error("the line defines no monitored job; expected five time fields, then `healthmon wrap NAME -- COMMAND`")
    return parsed


def _is_healthmon(word: str) -> bool:
    # A variable that the crontab does not set may be defined in a profile that the command sources.
    return word.rpartition("/")[2] == "healthmon" or word.startswith("$")


def _parse_wrap_arguments(arguments: list[str]) -> WrapArguments:
    wrap_arguments = parse_arguments(arguments)
    if re.search("[$`]", wrap_arguments.name):
        raise ValueError(f"NAME {wrap_arguments.name[:40]!r} has a shell expansion; expected a literal name")
    name = wrap_arguments.name
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or "\N{REPLACEMENT CHARACTER}" in name:
        raise ValueError(f"NAME {name[:40]!r} is invalid; expected 1 to {MAX_NAME_LENGTH} printable UTF-8 characters")
    return wrap_arguments


def _find_command_error(words: list[str]) -> str:
    """Return why the wrapper does not run all of `words`, the remainder of a line after its --, or ""."""
    if words and _SHELL_COMMAND.fullmatch(words[0]):
        return "the command starts with a shell builtin or an assignment, so it fails with exit status 127"
    if "wrap" not in words:
        for word, next_word in pairwise(words):
            if word in ("&&", ";") and _COMMAND_WORD.fullmatch(next_word):
                return f"the command after {word} runs outside the wrapper, so its failure is not recorded"
    return ""


def _split_shell_words(command: str, depth: int = 0) -> Iterator[str]:
    """Yield the shell words of `command` up to a comment or an unclosed quote, expanding a quoted `sh -c '...'`."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    with suppress(ValueError):
        for word in lexer:
            if word.startswith("#"):
                return
            if depth < 2 and re.search(r"\swrap\s.*\s--\s", word):
                yield from _split_shell_words(word, depth + 1)
            else:
                yield word
