"""Tests of the web pages in a real browser."""

from contextlib import closing

from playwright.sync_api import expect

from dev.testing.large_fleet import SPECIAL_CHARACTER_NAME
from dev.testing.web_harness import TOKEN, WarehouseFixture, create_listening_socket, serve_backend
from healthmon.store import alerts


def test_a_signed_link_shows_the_root_cause_and_allows_acknowledging_and_silencing(mobile_page, tmp_path):
    socket = create_listening_socket()
    public_url = f"http://127.0.0.1:{socket.getsockname()[1]}/healthmon"
    with (
        closing(WarehouseFixture(tmp_path, public_url)) as warehouse,
        serve_backend(warehouse.build_backend(token=TOKEN), socket),
    ):

        def load_incident():
            with warehouse.context.store.begin_read() as connection:
                return alerts.load_incidents_by_id(connection, [warehouse.page_message.incidents[0].id])[0]

        mobile_page.goto(warehouse.acknowledgement_link)
        expect(mobile_page.locator("h1")).to_have_text("ods_trade_orders_live failed at task load")
        expect(mobile_page.locator(".graph .focus .label")).to_have_text("ods_trade_orders_live")
        expect(mobile_page.locator(".graph .label").last).to_have_text("ads_trade_gmv_live")
        assert load_incident().acknowledgement is None

        mobile_page.get_by_label("Your name").fill("on-call")
        mobile_page.get_by_role("button", name="Acknowledge").click()
        expect(mobile_page.get_by_text("Acknowledged by on-call at 10:22.")).to_be_visible()
        assert load_incident().acknowledgement.author == "on-call"

        mobile_page.get_by_role("link", name="Sign in").click()
        mobile_page.get_by_label("Token").fill(TOKEN)
        mobile_page.get_by_label("Your name").fill("on-call")
        mobile_page.get_by_role("button", name="Sign in").click()
        mobile_page.locator(".graph .focus").click()
        expect(
            mobile_page.get_by_text("It is core because core work depends on it: ads_trade_gmv_live.")
        ).to_be_visible()

        mobile_page.locator("select[name=for]").select_option("4h")
        mobile_page.get_by_label("Reason").fill("fixing the loader")
        mobile_page.get_by_role("button", name="Silence this workflow").click()
        expect(
            mobile_page.get_by_text("Until 14:22 · by on-call · covers 1 workflow · fixing the loader")
        ).to_be_visible()
        assert load_incident().decisions[-1].detail == "fixing the loader"

        mobile_page.get_by_role("button", name="End now").click()
        expect(mobile_page.get_by_text("Nothing is silenced.")).to_be_visible()
        mobile_page.get_by_role("button", name="Sign out").click()
        expect(mobile_page.get_by_label("Token")).to_be_visible()


def test_every_page_fits_a_mobile_viewport(mobile_page, large_fleet):
    def assert_fits_viewport():
        mobile_page.wait_for_load_state()
        assert mobile_page.evaluate("document.documentElement.scrollWidth") <= 360, mobile_page.url

    with serve_backend(large_fleet.build_backend()) as base_url:
        mobile_page.goto(base_url + large_fleet.acknowledgement_link.removeprefix("http://localhost"))
        assert_fits_viewport()
        for section in "Overview", "Incidents", "Deadlines", "Silences", "Outbox", "Digests":
            mobile_page.get_by_role("link", name=section, exact=True).click()
            assert_fits_viewport()
        mobile_page.get_by_role("link", name="healthmon digest for").click()
        expect(mobile_page.frame_locator("iframe").get_by_text("New and still open")).to_be_visible()
        mobile_page.get_by_role("link", name="Workflows", exact=True).click()
        mobile_page.get_by_role("searchbox").fill("alert daily")
        mobile_page.keyboard.press("Enter")
        mobile_page.wait_for_url("**/workflows?q=*")
        assert_fits_viewport()
        mobile_page.get_by_role("link", name=SPECIAL_CHARACTER_NAME).click()
        expect(mobile_page.locator("h1")).to_have_text(SPECIAL_CHARACTER_NAME)
        assert_fits_viewport()
