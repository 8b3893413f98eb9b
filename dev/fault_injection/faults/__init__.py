"""The faults, each of which breaks or changes a component, advances the time, and restores what it broke."""

from collections.abc import Callable
from random import Random

from dev.fault_injection.environment import CampaignConfig
from dev.fault_injection.faults import channels, config_changes, host, leaks, sources, store
from dev.fault_injection.harness import CampaignHarness

FaultInjector = Callable[[CampaignHarness], None]


def sample_faults(config: CampaignConfig) -> list[FaultInjector]:
    """Return `config.fault_count` faults: shuffled rounds, with the upgrades and the storm at fixed fractions."""
    random, round_faults = Random(config.seed), _list_round_faults(config)
    faults: list[FaultInjector] = []
    while len(faults) < config.fault_count:
        faults += random.sample(round_faults, len(round_faults))
    for third in 1, 2:
        faults.insert(config.fault_count * third // 3, sources.upgrade_source)
    if config.has_storm:
        faults.insert(config.fault_count * 5 // 6, channels.send_storm)
    return faults[: config.fault_count]


def _list_round_faults(config: CampaignConfig) -> list[FaultInjector]:
    faults_by_kind = {
        "airflow": leaks.break_dag_imports,
        "sql": leaks.raise_driver_error,
        "cron": sources.unmount_spool,
    }
    return [
        *(host.kill_leader, host.kill_leader, host.kill_leader_while_sending, host.kill_leader_while_starting),
        *(host.restart_leader, host.suspend_leader, host.step_clock_forward, host.step_clock_backward),
        *(sources.restart_source, sources.reject_source_logins, sources.suspend_source),
        *(sources.restore_source_backup, sources.purge_source),
        *(store.lock_store, store.stop_store if config.has_postgres_store else store.exhaust_store_disk),
        *(channels.hang_pager, channels.delay_pager, channels.reject_deliveries, channels.reject_one_message),
        *(channels.revoke_one_channel, channels.revoke_only_channel, channels.revoke_all_channels),
        *(config_changes.rename_team, config_changes.remove_team, config_changes.replace_team_channels),
        *(config_changes.change_core_rules, config_changes.rotate_source_password, config_changes.change_source_url),
        *(faults_by_kind[kind] for kind in config.kinds if kind in faults_by_kind),
    ]
