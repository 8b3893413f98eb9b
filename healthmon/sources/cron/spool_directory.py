"""The listing of the spool directory, and the conditions under which a wrapper cannot record in it."""

import os
import pwd
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from healthmon.errors import SourceError
from healthmon.wrap import MARKER_PATTERN, SPOOL_FILE_PATTERN

# XFS refuses to create a file while it still reports a few free blocks.
_MIN_FREE_BYTES = 1_000_000
_WRITE_AND_SEARCH = 0o3


class SpoolDirectory:
    """The state of the spool at one poll. The constructor raises SourceError if it exists but is unreadable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.status: os.stat_result | None = None
        self.file_names: list[str] = []  # of spool files and markers, newest date first
        self.write_error = ""  # the reason that may prevent every user from recording
        try:
            self.status, usage = path.stat(), os.statvfs(path)
            self.file_names = sorted(filter(_is_record_file, os.listdir(path)), reverse=True)  # noqa: PTH208
        except FileNotFoundError:
            self.write_error = f"`spool` directory {path} does not exist; {self._format_remedy()}"
        except OSError as error:
            raise SourceError(f"cannot read `spool` directory {path}: {error.strerror}") from None
        else:
            # A file system without a limit on blocks or inodes reports a total of 0.
            is_out_of_blocks = usage.f_blocks and usage.f_bavail * usage.f_frsize < _MIN_FREE_BYTES
            if is_out_of_blocks or (usage.f_files and not usage.f_favail):
                self.write_error = f"the file system of `spool` directory {path} is full"

    @property
    def trusted_uids(self) -> set[int]:
        """Root and the spool's owner, who can modify any record."""
        return {0, self.status.st_uid if self.status else 0}

    def check_mounted(self, last_start_time: float) -> None:
        """Raise SourceError if the spool, in which a run was recorded at `last_start_time`, appears to be unmounted.

        A deletion of its files would have updated its modification time, whereas an empty mount point is older.
        """
        if self.status is None or (not self.file_names and self.status.st_mtime < last_start_time):
            raise SourceError(
                f"`spool` directory {self.path} had records, but is now missing or empty; expected it to be mounted. "
                f"If it was removed, {self._format_remedy()}"
            )

    def find_write_error(self, user_names: Collection[str]) -> str:
        """Return the reason that may prevent one of `user_names` from recording, or "". ACLs are not considered."""
        if self.status is None or self.write_error or self.status.st_mode & _WRITE_AND_SEARCH == _WRITE_AND_SEARCH:
            return self.write_error
        for user_name in sorted(user_names):
            with suppress(KeyError, ValueError):  # the user does not exist on this host or container
                if not _has_write_permission(pwd.getpwnam(user_name), self.status):
                    return f"user {user_name} cannot write to `spool` directory {self.path}; {self._format_remedy()}"
        return ""

    def _format_remedy(self) -> str:
        return f"as root, run `install -d -m 1777 {self.path}`"


def _is_record_file(name: str) -> bool:
    # Any user can create a file whose name is not UTF-8. It has surrogates, which the cursor could not store.
    return name.isprintable() and (fnmatchcase(name, SPOOL_FILE_PATTERN) or fnmatchcase(name, MARKER_PATTERN))


def _has_write_permission(user: pwd.struct_passwd, status: os.stat_result) -> bool:
    is_group_member = status.st_gid in os.getgrouplist(user.pw_name, user.pw_gid)
    shift = 6 if user.pw_uid == status.st_uid else 3 if is_group_member else 0
    return user.pw_uid == 0 or (status.st_mode >> shift) & _WRITE_AND_SEARCH == _WRITE_AND_SEARCH
