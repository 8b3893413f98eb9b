"""The objects that the components of a running service share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from healthmon.config.settings import Settings
from healthmon.store.database import Store
from healthmon.topology.fleet import Fleet
from healthmon.utils.signing import TokenSigner


@dataclass(frozen=True)
class ServiceContext:
    settings: Settings
    store: Store
    signer: TokenSigner
    fleet: Fleet
    clock: Callable[[], float]
    lock: threading.RLock = field(default_factory=threading.RLock)  # guards writes and consistent reads of `fleet`
    stop_event: threading.Event = field(default_factory=threading.Event)
