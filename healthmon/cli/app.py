"""The Typer application, which declares the commands and their options."""

import getpass
import sys
import time
from enum import StrEnum
from typing import Annotated

import typer

from healthmon.cli.backfill import run_backfill_command
from healthmon.cli.diff import run_diff_command
from healthmon.cli.grafana import grafana_app
from healthmon.cli.options import (
    ConfigOption,
    OutputFormat,
    TimeOption,
    TimezoneOption,
    UrlArgument,
    WindowOption,
    override_window,
    parse_duration_option,
    parse_time_option,
    read_settings,
)
from healthmon.errors import UsageError

app = typer.Typer(
    help="Health indicators, paging and a daily digest for batch schedulers.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

GlobsOption = Annotated[list[str] | None, typer.Option(metavar="GLOB")]
AuthorOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The user name to record.  [default: your login]")
]


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


class OutboxAction(StrEnum):
    LIST = "list"
    RETRY = "retry"
    DROP = "drop"


class DigestFormat(StrEnum):
    TEXT = "text"
    HTML = "html"
    CSV = "csv"
    JSON = "json"


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"healthmon {version('healthmon')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    context.call_on_close(sys.stdout.flush)  # Typer handles BrokenPipeError; the flush at exit would print it


@app.command("demo")
def run_demo_command(
    once: Annotated[bool, typer.Option("--once", help="Print the report, the pages and the digest, and exit.")] = False,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:9750",
) -> None:
    """Run the whole service on a simulated scheduler."""
    from healthmon.cli import demo

    demo.run_demo(listen, once=once)


@app.command("check")
def run_check_command(
    url: UrlArgument = None,
    config: ConfigOption = None,
    timezone: TimezoneOption = None,
    send: Annotated[bool, typer.Option("--send", help="Send a test message to every channel.")] = False,
) -> None:
    """Validate the config, connect, and list the core workflows."""
    settings = read_settings(config, url, timezone)
    from healthmon.cli import check

    raise typer.Exit(check.run_check(settings, send=send))


@app.command("report")
def run_report_command(
    url: UrlArgument = None,
    config: ConfigOption = None,
    timezone: TimezoneOption = None,
    at: TimeOption = None,
    window: WindowOption = None,
    output_format: Annotated[ReportFormat, typer.Option("--format")] = ReportFormat.TABLE,
    show_all: Annotated[bool, typer.Option("--all", help="List every workflow in the table.")] = False,
) -> None:
    """Print the indicators, read directly from the sources."""
    settings = override_window(read_settings(config, url, timezone), window)
    timestamp = parse_time_option("--at", at, settings) if at else time.time()
    from healthmon.cli import report

    raise typer.Exit(report.run_report(settings, timestamp, output_format, show_all=show_all))


@app.command("serve")
def run_serve_command(url: UrlArgument = None, config: ConfigOption = None, timezone: TimezoneOption = None) -> None:
    """Poll, page, and serve metrics and web pages."""
    settings = read_settings(config, url, timezone)
    from healthmon.cli.output import start_logging
    from healthmon.service.serve import run_service

    start_logging()
    run_service(settings)


@app.command("replay")
def run_replay_command(
    since: Annotated[str, typer.Option(metavar="TIME", help="ISO 8601.")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="[default: now]")] = None,
    url: UrlArgument = None,
    config: ConfigOption = None,
    timezone: TimezoneOption = None,
    output_format: Annotated[OutputFormat, typer.Option("--format")] = OutputFormat.TABLE,
) -> None:
    """Show the messages that this config would have sent."""
    settings = read_settings(config, url, timezone)
    start, end = (
        parse_time_option("--since", since, settings),
        parse_time_option("--until", until, settings) if until else time.time(),
    )
    if start >= min(end, time.time()):
        raise UsageError(f"--since must be in the past and before --until ({until or 'now'}), got {since!r}")
    from healthmon.cli import replay

    replay.run_replay(settings, start, end, output_format)


@app.command("digest")
def run_digest_command(
    config: ConfigOption = None,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="[default: every team]")] = None,
    output_format: Annotated[DigestFormat, typer.Option("--format")] = DigestFormat.TEXT,
    send: Annotated[bool, typer.Option("--send", help="Send it now. The daily digest is unaffected.")] = False,
) -> None:
    """Preview or send the digest."""
    settings = read_settings(config)
    from healthmon.cli import digest

    raise typer.Exit(digest.run_digest(settings, team, output_format, send=send))


@app.command("silence")
def run_silence_command(
    workflows: Annotated[list[str] | None, typer.Argument(help="Names or globs.")] = None,
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="At most 30d.")] = "2h",
    workflow: GlobsOption = None,
    project: GlobsOption = None,
    source: GlobsOption = None,
    tag: GlobsOption = None,
    reason: str = "",
    by: AuthorOption = None,
    show_list: Annotated[bool, typer.Option("--list", help="List the active silences.")] = False,
    end: Annotated[str | None, typer.Option(metavar="ID", help="End a silence now.")] = None,
    config: ConfigOption = None,
) -> None:
    """Silence pages for a duration."""
    settings = read_settings(config)
    from healthmon.cli import oncall

    if show_list:
        oncall.list_silences(settings)
    elif end:
        oncall.end_silence(settings, end)
    else:
        names = [*(workflows or ()), *(workflow or ())]
        match = {"workflow": names, "project": project or (), "source": source or (), "tag": tag or ()}
        oncall.add_silence(settings, match, parse_duration_option("--for", duration), reason, by or getpass.getuser())


@app.command("ack")
def run_ack_command(
    incident: Annotated[str | None, typer.Argument(help="An id or a workflow. Omit it to list incidents.")] = None,
    by: AuthorOption = None,
    config: ConfigOption = None,
) -> None:
    """Acknowledge an incident, to stop escalation and reminders."""
    settings = read_settings(config)
    from healthmon.cli import oncall

    oncall.acknowledge_incidents(settings, incident, by or getpass.getuser())


@app.command("explain")
def run_explain_command(
    workflow: Annotated[str, typer.Argument(help="A workflow's name or key, or an incident's id.")],
    config: ConfigOption = None,
) -> None:
    """Explain why a workflow did or did not page."""
    settings = read_settings(config)
    from healthmon.cli import oncall

    oncall.print_explanation(settings, workflow)


@app.command("outbox")
def run_outbox_command(
    action: Annotated[OutboxAction, typer.Argument()] = OutboxAction.LIST,
    ids: Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="With `list`, shows their text.")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Select all messages of this channel.")] = None,
    by: AuthorOption = None,
    config: ConfigOption = None,
) -> None:
    """List, retry or drop the messages that have not been delivered."""
    settings = read_settings(config)
    from healthmon.cli import outbox

    if action is OutboxAction.LIST:
        outbox.list_deliveries(settings, ids or (), channel)
    else:
        outbox.change_deliveries(
            settings, ids or (), channel, by or getpass.getuser(), drop=action is OutboxAction.DROP
        )


@app.command("token")
def run_token_command(url: UrlArgument = None, config: ConfigOption = None) -> None:
    """Print the token of the web pages and the API."""
    settings = read_settings(config, url)
    from healthmon.cli import oncall

    oncall.print_token(settings)


app.command("diff")(run_diff_command)
app.command("backfill")(run_backfill_command)
app.add_typer(grafana_app, name="grafana")


@app.command("wrap", context_settings={"ignore_unknown_options": True}, add_help_option=False)
def run_wrap_command(words: list[str]) -> None:
    """Run a cron job and record it: wrap NAME -- COMMAND."""
    from healthmon import wrap

    raise typer.Exit(wrap.main(words))
