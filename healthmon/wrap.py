"""`healthmon wrap`: run a cron job, and record its start and end in a spool.

This runs before every job, so it imports only lightweight modules of the standard library.

The spool is a directory that all users share, like /tmp. Each user appends JSON lines to their own daily file.
While a job runs, its wrapper holds a lock on the byte of that file whose offset is the run's id. The kernel
releases the lock whenever the wrapper terminates, so a reader can distinguish a running job from a lost run.

On a full disk an append fails, but a rename needs no data block. So each run first creates an empty placeholder file.
If a record cannot be appended, the placeholder is renamed to a marker: a file whose name contains the record.
"""

import _thread
import fcntl
import json
import os
import resource
import signal
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

DEFAULT_SPOOL = Path("/var/spool/healthmon")
SPOOL_VARIABLE = "HEALTHMON_SPOOL"
SPOOL_FILE_PATTERN = "????-??-??-*.runs"  # the date in UTC, then a random part
MARKER_SUFFIX = ".marker"
MARKER_PATTERN = f"????-??-??-*{MARKER_SUFFIX}"  # DATE-ID,STARTED,MANUAL,ENDED,STATUS,NAME.marker
SPOOL_RETENTION_SECONDS = 35 * 86400
MAX_NAME_LENGTH = 200

_USAGE = "usage: healthmon wrap [--spool DIR] NAME -- COMMAND..."
_HELP = f"""{_USAGE}

Run COMMAND and record when it started, when it ended and its exit status, as the job NAME.
Input, output, signals and the exit status pass through. The command itself is not recorded.

  --spool DIR  where to record; the default is ${SPOOL_VARIABLE}, or else {DEFAULT_SPOOL}"""
_EXIT_CANNOT_START = 126
_PLACEHOLDER_PATTERN = "????-??-??-*.placeholder"
# A spool on an unresponsive network mount blocks indefinitely.
_START_RECORD_TIMEOUT = 2.0
_END_RECORD_TIMEOUT = 60.0
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class WrapArguments:  # importing `typing` or `dataclasses` would delay every job by milliseconds
    def __init__(self, name: str, spool: str | None, command: list[str]) -> None:
        self.name, self.spool, self.command = name, spool, command


def parse_arguments(arguments: list[str]) -> WrapArguments:
    """Parse the command-line `arguments`. Raise ValueError, whose message quotes no argument, if they are invalid."""
    if "--" not in arguments:
        raise ValueError("the separator -- is missing: expected it between NAME and COMMAND")
    separator_index = arguments.index("--")
    tokens, names, spool = iter(arguments[:separator_index]), [], None
    for token in tokens:
        if token == "--spool":
            spool = next(tokens, "")
        elif token.startswith("--spool="):
            spool = token.partition("=")[2]
        else:
            names.append(token)
    if len(names) != 1 or names[0].startswith("-") or spool == "":
        raise ValueError("invalid arguments before --: expected one NAME and optionally --spool DIR")
    return WrapArguments(names[0], spool, arguments[separator_index + 1 :])


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["--help"], ["-h"]):
        print(_HELP)
        return 0
    try:
        parsed = parse_arguments(arguments)
        if not parsed.command:
            raise ValueError("COMMAND is missing: expected a command after --")
    except ValueError as error:
        _print_error(f"{error}; {_USAGE}")
        return 2
    spool = Path(parsed.spool or os.environ.get(SPOOL_VARIABLE) or DEFAULT_SPOOL)
    writer = _SpoolWriter(spool, parsed.name)
    writer.write_record(_START_RECORD_TIMEOUT)
    status = _run_command(parsed.command)
    writer.write_record(_END_RECORD_TIMEOUT, ended=time.time(), status=status)
    return status if status >= 0 else _exit_with_signal(-status)


class _SpoolWriter:
    """The writer of one run's spool records. Its errors are reported and never prevent the job from running."""

    def __init__(self, spool: Path, name: str) -> None:
        self._spool = spool
        self._name = name
        self._id = int.from_bytes(os.urandom(6))
        self._started = time.time()
        self._date = time.strftime("%Y-%m-%d", time.gmtime(self._started))
        self._is_manual = os.isatty(0)
        self._start_record = {"id": self._id, "name": name, "started": self._started, "manual": self._is_manual}
        if "TZ" not in os.environ:  # TZ would override the system timezone, which cron uses
            self._start_record["utc_offset"] = time.localtime().tm_gmtoff
        self._descriptor: int | None = None  # of the spool file that has the start record
        self._placeholder: Path | None = None  # its current path
        self._write_lock = _thread.allocate_lock()
        self._has_reported_error = False

    def write_record(self, timeout: float, **outcome: float) -> None:
        """Record the run's start or, with `outcome`, its end. After `timeout` seconds, continue in the background."""
        completion_lock = _thread.allocate_lock()
        completion_lock.acquire()

        def write_and_notify() -> None:
            try:
                with self._write_lock:
                    self._write_record(outcome)
            except OSError as error:
                remedy = f"; as root, run `install -d -m 1777 {self._spool}`"
                self._report_error(f"{error.strerror}{remedy if isinstance(error, PermissionError) else ''}")
            finally:
                completion_lock.release()

        # The thread inherits this mask, so that signals interrupt the main thread, which forwards them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
        try:
            _thread.start_new_thread(write_and_notify, ())
        except RuntimeError:  # a resource limit allows no thread
            write_and_notify()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if not completion_lock.acquire(timeout=timeout):
            self._report_error(f"the file system did not respond within {timeout:g} s")

    def _report_error(self, reason: str) -> None:
        if not self._has_reported_error:
            self._has_reported_error = True
            _print_error(f"cannot record the run in the spool {self._spool}: {reason}")

    def _write_record(self, outcome: dict[str, float]) -> None:
        if not (0 < len(self._name) <= MAX_NAME_LENGTH and self._name.isprintable()):
            raise OSError(0, f"NAME must be 1 to {MAX_NAME_LENGTH} printable characters, got {self._name[:40]!r}")
        if not outcome:
            self._create_placeholder()
        if self._placeholder and self._placeholder.suffix == MARKER_SUFFIX:
            self._rename_to_marker(self._placeholder, outcome)
            return
        try:
            descriptor = self._open_spool_file() if self._descriptor is None else self._descriptor
            _append_record(descriptor, self._start_record | outcome)
        except OSError:
            if self._placeholder is None:
                raise
            self._rename_to_marker(self._placeholder, outcome)
        else:
            self._descriptor = descriptor
            if outcome and self._placeholder:
                self._placeholder.unlink(missing_ok=True)

    def _create_placeholder(self) -> None:
        with suppress(FileExistsError):
            self._spool.mkdir(parents=True)
            self._spool.chmod(0o1777 if os.geteuid() == 0 else 0o755)
        with suppress(OSError):  # without a free inode, an append to an existing file can still succeed
            path = self._spool / f"{self._date}-{self._id:x}.placeholder"
            self._create_and_lock(path)
            self._placeholder = path

    def _rename_to_marker(self, path: Path, outcome: dict[str, float]) -> None:
        # NAME can exceed the length limit of a file name, so it is omitted if a spool file has the start record.
        name = self._name.replace("%", "%25").replace("/", "%2F") if self._descriptor is None else ""
        end_fields = f"{outcome['ended']:.3f},{outcome['status']}" if outcome else ","
        stem = f"{self._date}-{self._id:x},{self._started:.3f},{self._is_manual:d},{end_fields},{name}"
        self._placeholder = path.rename(self._spool / (os.fsdecode(stem.encode()) + MARKER_SUFFIX))

    def _open_spool_file(self) -> int:
        for path in self._spool.glob(f"{self._date}-*.runs"):
            with suppress(OSError):
                return self._open_and_lock(path, 0)
        self._delete_expired_files()
        # A random name prevents another user from creating the file first.
        return self._create_and_lock(self._spool / f"{self._date}-{os.urandom(6).hex()}.runs")

    def _create_and_lock(self, path: Path) -> int:
        descriptor = self._open_and_lock(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o644)
        return descriptor

    def _open_and_lock(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)
        try:
            # Reject links, which another user may have created to a different file of this user.
            file_status = os.fstat(descriptor)
            if not (
                flags
                or (
                    stat.S_ISREG(file_status.st_mode)
                    and file_status.st_uid == os.geteuid()
                    and file_status.st_nlink == 1
                )
            ):
                raise PermissionError
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._id)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _delete_expired_files(self) -> None:
        for pattern in SPOOL_FILE_PATTERN, MARKER_PATTERN, _PLACEHOLDER_PATTERN:
            for path in self._spool.glob(pattern):
                with suppress(OSError):  # the file belongs to another user
                    if path.lstat().st_mtime < time.time() - SPOOL_RETENTION_SECONDS:
                        path.unlink()


def _append_record(descriptor: int, record: object) -> None:
    # Appends are atomic. The leading newline terminates a previous line that a full disk truncated.
    line = f"\n{json.dumps(record)}\n".encode()
    if os.write(descriptor, line) < len(line):
        raise OSError(0, "the record was truncated: the disk is full, or the file is at its size limit")


def _run_command(command: list[str]) -> int:
    """Run `command` and return its exit status, or the negated number of the signal that terminated it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Signals that are already ignored, as under nohup, stay ignored.
    forwarded_signals = [
        signal_number for signal_number in _FORWARDED_SIGNALS if signal.getsignal(signal_number) is not signal.SIG_IGN
    ]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded_signals)
    try:
        if (child_pid := os.fork()) == 0:
            for signal_number in (*forwarded_signals, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores the last two
                signal.signal(signal_number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            # The shell resolves the command as under cron, runs scripts without #!, and sets statuses 126 and 127.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "healthmon wrap", *command], _read_original_environment())
    except OSError as error:
        _print_error(f"cannot start the job: {error.strerror}")
        os._exit(_EXIT_CANNOT_START)  # in the parent or the child; without an end record, the run counts as lost

    def forward_signal(signal_number: int, _frame: object) -> None:
        # In the foreground, the terminal also sends keyboard signals to the job.
        if not (signal_number in _KEYBOARD_SIGNALS and _is_in_foreground()):
            with suppress(OSError):
                os.kill(child_pid, signal_number)

    for signal_number in forwarded_signals:
        signal.signal(signal_number, forward_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def _read_original_environment() -> dict[str, str]:
    """Return the environment that this process was started with.

    Python adds LC_CTYPE to cron's minimal environment, which would change how jobs process text.
    """
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # there is no terminal
        return False


def _exit_with_signal(signal_number: int) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the wrapper's core dump would overwrite the job's
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    return 128 + signal_number


def _print_error(text: str) -> None:
    """Write `text` to standard error unbuffered: if the flush at exit failed, Python would exit with status 120."""
    if sys.stderr:  # otherwise descriptor 2 was closed at startup, and may now be a spool file
        with suppress(OSError):
            os.write(2, f"healthmon wrap: {text}\n".encode(errors="backslashreplace"))
