"""Tests of the selection of a proxy from the environment."""

import os

import pytest

from healthmon.errors import DeliveryError
from healthmon.transport.proxies import select_proxy

PROXY = "http://proxy.example.com:3128"


@pytest.mark.parametrize(
    "no_proxy, url, is_direct",
    [
        ("[::1]", "http://[::1]:9093/", True),
        ("::1", "http://[0:0::1]/", True),
        ("[::1]:9093", "http://[::1]:9093/", True),
        ("[::1]:9093", "http://[::1]:9094/", False),
        ("fd00::/8", "http://[fd12::7]/", True),
        ("[fd00::]/8", "http://[fd12::7]/", True),
        ("fd00::/8", "http://[fe80::7]/", False),
        ("[::1],fd00::/8", "https://example.com/", False),
        ("10.0.0.0/8", "http://10.1.2.3/", True),
        ("10.0.0.0/8,fd00::/8", "http://11.1.2.3/", False),
        ("10.1.2.3:80", "http://10.1.2.3/", True),
        ("Example.com", "https://a.EXAMPLE.com./", True),
        (".example.com", "https://example.com/", True),
        ("a.test *.example.com", "https://a.example.com/", True),
        ("example.com", "https://badexample.com/", False),
        ("example.com:443", "https://example.com/", True),
        ("http://example.com", "https://example.com/", False),
        ("a.test, *", "https://example.com/", True),
        (",.,[,a:b,<local>", "https://example.com/", False),
    ],
)
def test_no_proxy_matches_domains_addresses_networks_and_ports(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setattr(os, "environ", {"ALL_PROXY": PROXY, "NO_PROXY": no_proxy})
    assert select_proxy(url) == (None if is_direct else PROXY)


@pytest.mark.parametrize(
    "environment, url, expected",
    [
        ({"HTTP_PROXY": PROXY}, "https://example.com/", None),
        ({"HTTPS_PROXY": "proxy.example.com:3128", "ALL_PROXY": "socks4://unused"}, "https://example.com/", PROXY),
        ({"all_proxy": "socks://a:b@proxy/"}, "https://example.com/", "socks5h://a:b@proxy:1080"),
        ({"ALL_PROXY": PROXY, "HTTPS_PROXY": PROXY}, "smtp://example.com:587", None),
        ({"SMTP_PROXY": PROXY}, "smtp://example.com:587", PROXY),
    ],
)
def test_the_variable_of_the_urls_scheme_takes_precedence(monkeypatch, environment, url, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert select_proxy(url) == expected


@pytest.mark.parametrize("value", ["socks4://a:s3cret@proxy", "http://a:s3cret/x@proxy", "http://[s3cret", "http://"])
def test_an_invalid_proxy_url_names_the_variable_and_omits_the_value(monkeypatch, value):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": value})
    with pytest.raises(DeliveryError, match="HTTPS_PROXY is not a supported proxy URL") as raised:
        select_proxy("https://example.com/")
    assert "s3cret" not in str(raised.value)
