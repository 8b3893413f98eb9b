"""Fixtures that create service harnesses."""

import pytest

from dev.testing.receivers import start_webhook_receiver
from tests.service.delivery_harness import DeliveryHarness
from tests.service.harness import ServiceHarness


@pytest.fixture
def harness_factory(tmp_path):
    harnesses = []

    def create_harness(store=f"sqlite:///{tmp_path / 'store.db'}", **options):
        harnesses.append(ServiceHarness(store, **options))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.stop_replicas()


@pytest.fixture
def harness(harness_factory):
    return harness_factory()


@pytest.fixture
def service(tmp_path):
    """A DeliveryHarness that has not started; call its `start_service`."""
    with start_webhook_receiver() as receiver:
        harness = DeliveryHarness(f"sqlite:///{tmp_path / 'store.db'}", receiver)
        yield harness
        harness.stop_replicas()
