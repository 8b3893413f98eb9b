"""The `healthmon digest` command, which builds each team's next digest at the current time."""

import sys
import time
from contextlib import closing, suppress

from healthmon.analysis.replay import replay_history
from healthmon.channels import create_channel
from healthmon.cli.oncall import load_stored_fleet
from healthmon.cli.output import print_json, print_warning, show_progress
from healthmon.config.settings import Settings, Team
from healthmon.errors import DeliveryError, NoStoreError, UsageError
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.incidents import Incident
from healthmon.model.messages import Message
from healthmon.notifications.digest import DigestBuilder
from healthmon.notifications.routing import select_digest_channels
from healthmon.store import alerts
from healthmon.store.database import Store
from healthmon.topology.config_checks import find_config_warnings
from healthmon.topology.fleet import Fleet
from healthmon.utils.units import DAY


def run_digest(settings: Settings, team_name: str | None, output_format: str, *, send: bool) -> int:
    teams = [team for team in settings.routed_teams if team_name in (None, team.name)]
    if not teams:
        team_names = ", ".join(team.name for team in settings.routed_teams)
        raise UsageError(f"--team: unknown team {team_name!r}; expected one of {team_names}")
    now = time.time()
    fleet, incidents, engine_state = _load_digest_inputs(settings, now)
    config_warnings = find_config_warnings(fleet)
    messages = [
        DigestBuilder(
            fleet, team, incidents, engine_state.digest_start_times.get(team.name, now - DAY), now
        ).build_message(engine_state, config_warnings)
        for team in teams
    ]
    if send:
        delivery_results = [
            _send_digest(settings, team, message) for team, message in zip(teams, messages, strict=True)
        ]
        return int(not all(delivery_results))
    if output_format == "json":
        print_json({"messages": [message.build_payload() for message in messages]})
    else:
        for message in messages:
            content = {"text": f"{message.title}\n\n{message.text}\n", "html": message.html, "csv": message.csv}[
                output_format
            ]
            sys.stdout.write(content or "")
    return 0


def _load_digest_inputs(settings: Settings, now: float) -> tuple[Fleet, list[Incident], AlertEngineState]:
    """Return the fleet, the incidents and the alert engine state from the store.

    If the service has never run, compute them by replaying the last day.
    """
    with suppress(NoStoreError), closing(Store(settings.store, create=False)) as store:
        fleet = load_stored_fleet(store, settings)
        with store.begin_read() as connection:
            if (engine_state := alerts.load_engine_state(connection)).digest_start_times:
                return (
                    fleet,
                    alerts.load_incidents_since(connection, min(engine_state.digest_start_times.values())),
                    engine_state,
                )
    with show_progress() as report_progress:
        replay_result = replay_history(settings, now - DAY, now, report_progress)
    replay_result.engine.state.digest_start_times = {team.name: now - DAY - 1 for team in settings.routed_teams}
    return replay_result.fleet, list(replay_result.incidents.values()), replay_result.engine.state


def _send_digest(settings: Settings, team: Team, message: Message) -> bool:
    is_delivered = True
    for name in select_digest_channels(settings, team):
        if name not in settings.channels:
            raise UsageError(f"--send: team {team.name!r} has no `digest` channel; set one in the config")
        try:
            create_channel(settings.channels[name]).send_message(message)
            print(f"sent the digest of {team.name} to {name}")
        except DeliveryError as error:
            print_warning(f"channel {name}: {error}")
            is_delivered = False
    return is_delivered
