"""Compare outputs with the files in `expected/`, or rewrite those files."""

import difflib
import hashlib
import shutil
from pathlib import Path

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
CHECKSUM_FILE = "SHA256SUMS"
MAX_DIFF_LINES = 60


def build_golden_files(outputs, verbatim_names):
    """Return the content to commit by file name: the outputs in `verbatim_names`, and a checksum of each other one."""
    files = {name: outputs[name] for name in verbatim_names}
    if hashed_names := sorted(outputs.keys() - files.keys()):
        files[CHECKSUM_FILE] = "".join(
            f"{hashlib.sha256(outputs[name].encode()).hexdigest()}  {name}\n" for name in hashed_names
        )
    return files


def write_files(directory, files):
    """Replace the content of `directory` with `files`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for name, text in files.items():
        (directory / name).write_bytes(text.encode())


def compute_diff(directory, actual_files):
    """Return a unified diff from the files in `directory` to `actual_files`. It is empty if they are equal."""
    expected_files = {path.name: path.read_bytes().decode() for path in directory.glob("*")}
    lines = []
    for name in sorted(expected_files.keys() | actual_files.keys()):
        expected, actual = expected_files.get(name), actual_files.get(name)
        if expected != actual:
            versions = [("<no such file>\n" if text is None else text).splitlines(True) for text in (expected, actual)]
            diff_lines = list(difflib.unified_diff(*versions, f"expected/{name}", f"actual/{name}", n=1))
            lines += diff_lines[:MAX_DIFF_LINES]
            if len(diff_lines) > MAX_DIFF_LINES:
                lines.append(f"... and {len(diff_lines) - MAX_DIFF_LINES} more lines\n")
    return "".join(lines)
