"""Tests of the validation of channel settings."""

import pytest
from pydantic import ValidationError

from tests.channels.samples import parse_settings

EMAIL_OPTIONS = {"type": "email", "host": "smtp.example.com", "from": "hm@example.com", "to": "a@example.com"}
URL = "https://pager.example.com/s3cret"


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ("starttls", 587)),
        ({"port": 465}, ("ssl", 465)),
        ({"tls": "ssl"}, ("ssl", 465)),
        ({"tls": "none"}, ("none", 25)),
    ],
)
def test_the_smtp_port_and_tls_defaults_are_derived_from_each_other(options, expected):
    email_settings = parse_settings(EMAIL_OPTIONS | options)
    assert (email_settings.encryption, email_settings.address[1]) == expected


@pytest.mark.parametrize(
    "options, expected_error",
    [
        ({"type": "webhook", "url": "pager.example.com/s3cret"}, "invalid HTTP URL"),
        ({"type": "webhook", "url": URL, "headers": {"X-Key": "s3cret\nHost: x"}}, "one line"),
        ({"type": "webhook", "url": URL, "format": "form"}, "requires a `body`"),
        ({"type": "webhook", "url": URL, "success": {}}, "expected `fields`"),
        ({"type": "webhook", "url": URL, "success": {"regex": "("}}, "valid regular expression"),
        ({"type": "webhook", "url": URL, "max_bytes": 10}, "1000"),
        ({"type": "alertmanager", "url": URL, "labels": {"team": "x"}}, "'team' is reserved; expected none of"),
        ({"type": "pagerduty", "routing_key": "s3cret"}, "32"),
        ({"type": "feishu", "url": URL, "mention": 'x"><at'}, "mention"),
        (EMAIL_OPTIONS | {"to": "a@example.com, b@example.com"}, "several as a list"),
        (EMAIL_OPTIONS | {"host": "smtp.example.com:25"}, "host"),
        (EMAIL_OPTIONS | {"username": "hm"}, "requires a `password`"),
    ],
)
def test_a_validation_error_states_the_cause_and_omits_the_secret(options, expected_error):
    with pytest.raises(ValidationError, match=expected_error) as raised:
        parse_settings(options)
    assert "s3cret" not in str(raised.value)
