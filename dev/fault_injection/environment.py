"""The surroundings of the service in one campaign configuration: sources, a store, receivers and a stepped clock."""

import math
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import sqlalchemy as sa

from dev.fault_injection import workload
from dev.fault_injection.checker.records import CampaignEvidence
from dev.fault_injection.installations import INSTALLATION_TYPES
from dev.fault_injection.launcher import SharedClockOffset
from dev.fault_injection.logins import SourceLogin
from dev.fault_injection.outputs import dump_postgres_store, dump_sqlite_store
from dev.fault_injection.planned_source import PlannedSource
from dev.fault_injection.receivers import CHANNEL_NAMES, RECEIVER_TYPES, NginxWebhookReceiver, SmtpReceiver
from dev.fault_injection.scheduler import CLOCK_OVERRIDE_OPTION, LIVE_DATABASE, CampaignScheduler, shift_clock
from dev.fault_injection.secret_generator import SecretGenerator
from dev.fault_injection.teams import CORE_TIER, RoutingConfig
from dev.testing.receivers import WebhookRequest, WebhookResponse, start_webhook_receiver
from dev.testing.servers import LocalDatabaseServer, MariaDB, Postgres

POLL_SECONDS = 0.8
WAREHOUSE = "warehouse"  # the name of the DolphinScheduler source


@dataclass(frozen=True)
class CampaignConfig:
    name: str
    start_time: int
    postgres_kinds: tuple[str, ...] = ()  # of the sources on PostgreSQL, besides DolphinScheduler
    mariadb_kinds: tuple[str, ...] = ()
    has_cron_source: bool = False
    has_postgres_store: bool = False
    replica_count: int = 1
    has_storm: bool = False
    fault_count: int = 56
    seed: int = 1
    max_seconds: float = math.inf  # no further fault is injected after this much real time

    @property
    def kinds(self) -> tuple[str, ...]:
        return *self.postgres_kinds, *self.mariadb_kinds, *(["cron"] if self.has_cron_source else [])


class CampaignEnvironment:
    def __init__(self, campaign_config: CampaignConfig, directory: Path, stack: ExitStack) -> None:
        self.campaign_config, self.random = campaign_config, Random(campaign_config.seed)
        self._directory, self._stack = directory, stack
        self.evidence = CampaignEvidence(frozenset(CHANNEL_NAMES))
        self.secrets = SecretGenerator(self.evidence, campaign_config.seed)
        self.routing = RoutingConfig(self.random)
        self._start_sources()
        self._start_store()
        self._start_receivers()
        self.clock_offset, self.clock_skew = campaign_config.start_time - time.time(), 0.0
        self.host_clock = SharedClockOffset(directory / "clock")
        self.set_clocks()

    @property
    def now(self) -> float:
        """The simulated time, without `clock_skew`."""
        return time.time() + self.clock_offset

    @property
    def source_names(self) -> list[str]:
        return [WAREHOUSE, *self.sources]

    def add_source(self, name: str, kind: str, server: LocalDatabaseServer | None, now: float) -> PlannedSource:
        location = server.create_database() if server else str(self._directory / name)
        source = self.sources[name] = PlannedSource(name, INSTALLATION_TYPES[kind](location, self.secrets), now)
        self._stack.callback(source.installation.close_connections)
        if server:
            self.logins[name] = SourceLogin(server, location.rpartition("/")[2], self.secrets)
        return source

    def remove_source(self, name: str) -> None:
        del self.sources[name], self.logins[name]

    def set_clocks(self) -> None:
        urls = [login.server.build_url(login.database) for login in self.logins.values() if login.is_postgres]
        for url in *urls, *([self.store_url] if self.store_server else []):
            with suppress(sa.exc.OperationalError):  # the server is down; its clock is set after it restarts
                shift_clock(url, self.clock_offset)
        self.host_clock.mariadb_offset = self.clock_offset
        self.host_clock.offset = self.clock_offset + self.clock_skew

    def advance_schedulers(self) -> None:
        now = self.now
        self.scheduler.simulation.advance_to(now)
        for source in self.sources.values():
            source.advance_to(now)

    def dump_store(self) -> bytes:
        if self.store_server:
            return dump_postgres_store(self.store_server, self.store_url)
        return dump_sqlite_store(self.store_file)

    def build_service_config(self) -> dict[str, object]:
        options = {WAREHOUSE: {"timezone": workload.ZONE}} | {
            name: source.installation.source_options for name, source in self.sources.items()
        }
        return {
            "sources": [
                {"name": name, **options[name]} | ({"url": self.logins[name].url} if name in self.logins else {})
                for name in options
            ],
            "store": self._service_store_url,
            "poll": POLL_SECONDS,
            "public_url": "https://healthmon.example.com",
            "token": self._web_token,
            "heartbeat_url": self._heartbeat_url,
            "core": [*self.scenario.fleet.build_core_rules(), *self.routing.build_core_rules()],
            "channels": self._channel_configs,
            "teams": self.routing.build_team_configs(),
            "digest": {"at": workload.DIGEST_AT, "timezone": workload.ZONE},
        }

    def _start_sources(self) -> None:
        config = self.campaign_config
        hours = config.fault_count + 12
        self.scenario = workload.build_scenario(config.start_time, hours, config.seed)
        postgres = self._stack.enter_context(Postgres(CLOCK_OVERRIDE_OPTION))
        self.scheduler = CampaignScheduler(postgres, self.scenario, config.start_time)
        self._stack.callback(self.scheduler.close)
        self.sources: dict[str, PlannedSource] = {}  # by name, without DolphinScheduler
        self.logins = {WAREHOUSE: SourceLogin(postgres, LIVE_DATABASE, self.secrets)}  # by source name, without cron
        self.source_servers: list[LocalDatabaseServer] = [postgres]
        if config.mariadb_kinds:
            self.source_servers.append(self._stack.enter_context(MariaDB()))
        for kind in config.kinds:
            server = None if kind == "cron" else self.source_servers[kind in config.mariadb_kinds]
            source = self.add_source(get_source_name(kind), kind, server, config.start_time)
            groups = self.random.sample(CHANNEL_NAMES, 3)
            tiers = CORE_TIER, CORE_TIER, "other"
            names = [f"{tier}_{group}_{kind}_hourly" for tier, group in zip(tiers, groups, strict=True)]
            self.evidence.incidents += source.plan_hourly_workflows(names, hours, self.random)
            source.advance_to(config.start_time)

    def _start_store(self) -> None:
        self.store_file = self._directory / "healthmon.db"
        self.store_server: Postgres | None = None
        self.store_url = self._service_store_url = f"sqlite:///{self.store_file}"
        if self.campaign_config.has_postgres_store:
            self.store_server = server = self._stack.enter_context(Postgres(CLOCK_OVERRIDE_OPTION))
            password = self.secrets.create_secret("the store's password")
            server.execute(f"create user healthmon password '{password}'", "create database store owner healthmon")
            self.store_url = server.build_url("store")
            self._service_store_url = server.build_url("store", "healthmon", password)

    def _start_receivers(self) -> None:
        self.receivers = {
            receiver_type.name: receiver_type(self.evidence, self.secrets, lambda: self.now)
            for receiver_type in RECEIVER_TYPES
        }
        self._channel_configs = {
            name: receiver.start(self._stack, self._directory) for name, receiver in self.receivers.items()
        }
        pager, mail = self.receivers["pager"], self.receivers["mail"]
        assert isinstance(pager, NginxWebhookReceiver) and isinstance(mail, SmtpReceiver)
        self.pager, self.process_variables = pager, {"SSL_CERT_FILE": str(mail.certificate_path)}
        self._channel_configs["pager"]["timeout"] = "3s"
        watchdog = self._stack.enter_context(start_webhook_receiver(self._record_heartbeat))
        self._heartbeat_url = f"{watchdog.url}/{self.secrets.create_secret('the token in heartbeat_url')}"
        self._web_token = self.secrets.create_secret("the web server's token")

    def _record_heartbeat(self, request: WebhookRequest) -> WebhookResponse:
        self.evidence.heartbeat_times.append(self.now)
        return WebhookResponse()


def get_source_name(kind: str) -> str:
    return f"{kind}_prod"
