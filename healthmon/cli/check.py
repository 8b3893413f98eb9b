"""The `healthmon check` command."""

import time
import uuid

from healthmon.analysis.snapshot import load_catalogs
from healthmon.channels import create_channels
from healthmon.cli.output import print_warning
from healthmon.config.settings import Settings
from healthmon.errors import DeliveryError, NoStoreError, StoreError, UsageError
from healthmon.model.messages import IncidentSummary, Message, MessageType
from healthmon.notifications.formatting import format_workflow_name
from healthmon.notifications.i18n import MessageFormatter
from healthmon.store.database import Store
from healthmon.topology.config_checks import find_config_warnings, find_teams_without_route, list_matches_by_rule
from healthmon.topology.fleet import Fleet
from healthmon.utils.text import sanitize_line


def run_check(settings: Settings, *, send: bool) -> int:
    now = time.time()
    fleet, formatter = load_catalogs(settings, now), MessageFormatter("en", settings.zone)
    for state in fleet.sources.values():
        if state.error:
            print_warning(f"{state.name}: {state.error}")
        else:
            snapshots = [snapshot for snapshot in fleet.list_visible_snapshots() if snapshot.source == state.name]
            core_count = sum(fleet.is_core(snapshot.ref) for snapshot in snapshots)
            print(
                f"source {state.name}: {state.kind}, {state.description}; "
                f"{len(snapshots):,} workflows, {core_count:,} core"
            )
    check_results = [not state.error for state in fleet.sources.values()]
    if any(check_results):
        _print_rules(fleet, formatter)
    if "store" in settings.model_fields_set:
        check_results.append(_check_store(settings.store))
    check_results += [_check_channel(settings, name, now, send=send) for name in settings.channels]
    if teams := find_teams_without_route(fleet):
        raise UsageError(f"teams: team {teams[0]!r} owns core workflows, but its `page` is empty; expected a channel")
    return int(not all(check_results))


def _print_rules(fleet: Fleet, formatter: MessageFormatter) -> None:
    settings = fleet.settings
    for rule, refs in zip(settings.core, list_matches_by_rule(fleet), strict=True):
        names = formatter.join_names(sorted(format_workflow_name(fleet, ref) for ref in refs), 8)
        print(f"core rule {rule}: {len(refs):,} matched" + (f": {names}" if refs else ""))
    if upstream := fleet.graph.core - fleet.graph.explicit_core:
        names = formatter.join_names(sorted(format_workflow_name(fleet, ref) for ref in upstream), 8)
        print(f"core as upstream dependencies: {len(upstream):,}: {names}")
    for team in settings.routed_teams:
        print(f"team {team.name}: pages to {', '.join(team.page) or '-'}; digest to {', '.join(team.digest) or '-'}")
    print(f"digest at {settings.digest.at:%H:%M}; time zone of the digest and deadlines: {settings.zone}")
    for warning in find_config_warnings(fleet):
        print("warning: " + formatter.format_config_warning(warning.code, warning.subject, warning.detail))


def _check_store(url: str) -> bool:
    """Return whether the store can be opened or is yet to be created. Never create or migrate it."""
    try:
        Store(url, create=False, migrate=False).close()
    except NoStoreError:
        pass
    except StoreError as error:
        print_warning(str(error))
        return False
    return True


def _check_channel(settings: Settings, name: str, now: float, *, send: bool) -> bool:
    channel = create_channels({name: settings.channels[name]})[name]
    if not send:
        return True
    title, message_id = "Test message from healthmon", uuid.uuid4().hex[:16]
    summary = IncidentSummary(message_id, "test", "healthmon", None, None, None, False, (), None, title, now)
    summaries = (summary,) if channel.tracks_incidents else ()
    text = f"`healthmon check --send` is testing the channel {sanitize_line(name)}. No action is required."
    page = Message(message_id, MessageType.PAGE, now, settings.default_team.name, title, text, summaries)
    try:
        channel.send_test_message(page)
    except DeliveryError as error:
        print_warning(f"channel {name}: {error}")
        return False
    print(f"channel {name}: the test message was accepted")
    return True
