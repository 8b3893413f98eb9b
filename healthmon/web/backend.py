"""The dependencies of the web server, none of which connects to a scheduler's database."""

from collections.abc import Callable
from dataclasses import dataclass, field

from healthmon.config.settings import Settings
from healthmon.store.database import Store
from healthmon.topology.fleet import Fleet
from healthmon.utils.signing import TokenSigner


@dataclass(frozen=True)
class WebBackend:
    settings: Settings
    fleet: Fleet
    store: Store
    signer: TokenSigner
    token: str | None = field(repr=False)  # None disables authentication, which only the demo does
    clock: Callable[[], float]
    get_compressed_metrics: Callable[[], bytes]  # gzipped
    get_health_error: Callable[[], str]  # returns the reason that the process is unhealthy, or "" if it is healthy
    is_ready: Callable[[], bool]
    evaluate_alerts: Callable[[], None]  # immediately applies a newly stored acknowledgement or silence
