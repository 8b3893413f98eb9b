"""The command-line interface and its entry point.

Commands import their dependencies when they run, so that `--help` and `wrap` start quickly.
"""

import gc
import io
import sys

# At the default thresholds the collector repeatedly traverses every run history, which has few reference cycles.
GC_THRESHOLDS = 100_000, 20, 100


def main() -> None:
    if sys.argv[1:2] == ["wrap"]:
        from healthmon import wrap

        sys.exit(wrap.main(sys.argv[2:]))

    from healthmon.cli.streams import sanitize_standard_streams
    from healthmon.errors import HealthmonError

    gc.set_threshold(*GC_THRESHOLDS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be unable to encode a workflow's name
    sanitize_standard_streams()
    try:
        from healthmon.cli.app import app

        app(prog_name="healthmon")
    except KeyboardInterrupt:  # while importing; Typer handles a later one
        sys.exit(130)
    except HealthmonError as error:
        print(f"healthmon: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
