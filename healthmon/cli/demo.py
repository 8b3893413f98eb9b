"""The `healthmon demo` command, which runs the service against a simulated DolphinScheduler."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from healthmon.analysis.replay import replay_history
from healthmon.analysis.snapshot import build_fleet_snapshot
from healthmon.cli.output import create_console, start_logging
from healthmon.cli.report import print_table
from healthmon.config.fields import parse_listen_address
from healthmon.config.settings import Settings
from healthmon.demo.database import DemoDatabase
from healthmon.demo.scenarios import build_demo_scenario
from healthmon.errors import UsageError
from healthmon.model.messages import Message
from healthmon.notifications.digest import DigestBuilder
from healthmon.topology.config_checks import find_config_warnings
from healthmon.utils.units import DAY, MINUTE

_ZONE = "Asia/Shanghai"
_INCIDENT_DURATION = 10 * MINUTE  # from the injected failure until the incident is resolved


def run_demo(listen: str, *, once: bool) -> None:
    try:
        parse_listen_address(listen)
    except ValueError as error:
        raise UsageError(f"--listen: {error}") from None
    now = time.time()
    scenario = build_demo_scenario(now - _INCIDENT_DURATION if once else now + 1, zone=_ZONE)
    with tempfile.TemporaryDirectory(prefix="healthmon-demo-") as directory:
        path = Path(directory, "dolphinscheduler.db")
        settings = Settings.model_validate(
            {
                "sources": [{"name": "warehouse", "url": f"sqlite:///{path}"}],
                "store": f"sqlite:///{Path(directory, 'healthmon.db')}",
                "listen": listen,
                "poll": "15s" if once else "1s",
                "core": scenario.fleet.build_core_rules(),
                "digest": {"timezone": _ZONE},
            }
        )
        with closing(DemoDatabase(scenario, path)) as database:
            database.advance_to(now)
            if once:
                _print_demo_output(settings, now)
            else:
                _serve_simulation(settings, database)


def _print_demo_output(settings: Settings, now: float) -> None:
    terminal = create_console()
    terminal.rule("Report")
    print_table(build_fleet_snapshot(settings, now), now, 12)
    replay_result = replay_history(settings, now - DAY, now)
    terminal.rule("Pages of the last day")
    for message in replay_result.messages:
        if message.html is None:
            _print_message(message)
    terminal.rule("Digest")
    digest = DigestBuilder(
        replay_result.fleet, settings.default_team, replay_result.incidents.values(), now - DAY - 1, now
    )
    _print_message(digest.build_message(replay_result.engine.state, find_config_warnings(replay_result.fleet)))


def _print_message(message: Message) -> None:
    terminal = create_console()
    terminal.print(f"[{message.type.value}] {message.title}", style="bold")
    terminal.print(message.text.removeprefix(message.title).strip() + "\n")


def _serve_simulation(settings: Settings, database: DemoDatabase) -> None:
    from healthmon.service.serve import catch_stop_signals, start_service
    from healthmon.web.access import is_loopback

    start_logging()
    signals = catch_stop_signals()
    # The data is simulated, so a local demo needs no sign-in.
    with start_service(settings, requires_token=not is_loopback(settings.address[0])) as address:
        print(f"healthmon is watching a simulated warehouse. Pages: {address}  Metrics: {address}/metrics")
        print("A core task is about to fail, and its page will appear below. Press Ctrl-C to stop.", flush=True)
        while not signals:
            time.sleep(0.25)
            database.advance_to(time.time())
