"""Fixtures of monitored fleets and of an HTTP client and a browser for their web server."""

import shutil
from contextlib import ExitStack, closing

import httpx
import pytest
from playwright.sync_api import sync_playwright

from dev.testing.large_fleet import LargeFleetFixture
from dev.testing.web_harness import WarehouseFixture, serve_backend

OFFLINE_ARGUMENTS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_ARGUMENTS)


@pytest.fixture
def mobile_page(browser):
    page = browser.new_page(viewport={"width": 360, "height": 740})
    csp_violations = []
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and csp_violations.append(message.text)
    )
    yield page
    page.close()
    assert csp_violations == []


@pytest.fixture(scope="session")
def warehouse(tmp_path_factory):
    """The demo fleet, shared by the session; tests must not modify it."""
    with closing(WarehouseFixture(tmp_path_factory.mktemp("warehouse"))) as harness:
        yield harness


@pytest.fixture(scope="session")
def large_fleet(tmp_path_factory):
    """A fleet of 400 generated workflows, shared by the session; tests must not modify it."""
    with closing(LargeFleetFixture(tmp_path_factory.mktemp("generated"), 400)) as harness:
        yield harness


@pytest.fixture
def mutable_fleet(tmp_path):
    with closing(LargeFleetFixture(tmp_path, 40)) as harness:
        yield harness


@pytest.fixture
def client_factory():
    """A function that serves a backend and returns an HTTP client for it."""
    with ExitStack() as stack:

        def create_client(backend):
            base_url = stack.enter_context(serve_backend(backend))
            return stack.enter_context(httpx.Client(base_url=base_url, trust_env=False))

        yield create_client
