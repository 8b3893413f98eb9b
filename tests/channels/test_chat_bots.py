"""Tests of the DingTalk, WeCom and Feishu channels, against fakes that apply their published rules."""

import time
from urllib.parse import parse_qs, urlsplit

import pytest

from dev.testing.receivers import WebhookResponse, start_webhook_receiver
from healthmon.channels import create_channels
from tests.channels.samples import (
    SAMPLE_TIMESTAMP,
    build_channel,
    build_message,
    build_storm,
    capture_delivery_error,
    count_reported_lines,
    parse_settings,
)

SECRET = "SECtest"


class FakeChatBot:
    code_field = "errcode"

    def __init__(self):
        self.now = 0
        self.request_times = []
        self.texts = []
        self.bodies = []

    def __call__(self, request):
        self.request_times.append(self.now)
        is_rate_limited = sum(timestamp >= self.now - 60 for timestamp in self.request_times) > self.max_per_minute
        code = self.rate_limit_code if is_rate_limited else self.get_error_code(request)
        if not code:
            self.texts.append(self.extract_text(request.json))
            self.bodies.append(request.json)
        return WebhookResponse(200, {self.code_field: code})

    def extract_text(self, body):
        return body["text"]["content"]

    def build_channel(self, **options):
        return build_channel(url=f"{self.url}?token=abc", **{**self.channel_options, **options})


class FakeDingTalk(FakeChatBot):
    max_per_minute, rate_limit_code = 20, 130101

    @property
    def channel_options(self):
        return {"type": "dingtalk", "secret": SECRET}

    def get_error_code(self, request):
        expected_signature = "aZLLrriXgn05YbwaGR7knYsLeJADjr9NwLaNNKpxh4g="
        if parse_qs(urlsplit(request.path).query) != {
            "token": ["abc"],
            "timestamp": [f"{SAMPLE_TIMESTAMP}000"],
            "sign": [expected_signature],
        }:
            return 310000
        return 460101 if len(request.body) > 20_000 else 0


class FakeWeCom(FakeChatBot):
    max_per_minute, rate_limit_code = 20, 45009

    @property
    def channel_options(self):
        return {"type": "wecom"}

    def get_error_code(self, request):
        return 40058 if len(self.extract_text(request.json).encode()) > 2048 else 0


class FakeFeishu(FakeChatBot):
    max_per_minute, rate_limit_code, code_field = 100, 11232, "code"

    @property
    def channel_options(self):
        return {"type": "feishu", "secret": SECRET}

    def get_error_code(self, request):
        body = request.json
        if (body.get("timestamp"), body.get("sign")) != (
            str(SAMPLE_TIMESTAMP),
            "G7XpBpG8NgG02fJOAhX6FRAObIljmFoxVReo8I62pEk=",
        ):
            return 19021
        return 9499 if len(request.body) > 20_000 else 0

    def extract_text(self, body):
        return body["content"]["text"]


@pytest.fixture(params=[FakeDingTalk, FakeWeCom, FakeFeishu])
def chat_bot(request, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAMPLE_TIMESTAMP)
    chat_bot = request.param()
    with start_webhook_receiver(chat_bot) as receiver:
        chat_bot.url = receiver.url
        yield chat_bot


def parametrize_bots(*bot_classes):
    return pytest.mark.parametrize("chat_bot", bot_classes, indirect=True)


def test_a_signed_page_is_delivered_with_the_keyword(chat_bot):
    chat_bot.build_channel(keyword="告警").send_message(build_message())
    assert chat_bot.texts == ["[告警] ods_orders failed\nIt holds up ads_gmv."]


@parametrize_bots(FakeDingTalk, FakeFeishu)
def test_a_wrong_secret_is_a_permanent_error_that_names_the_setting(chat_bot):
    error = capture_delivery_error(chat_bot.build_channel(secret="wrong"), build_message())
    assert error.kind == "permanent" and "`secret`" in str(error)


def test_a_long_chinese_message_is_truncated_by_bytes_with_the_omitted_line_count(chat_bot):
    lines = [f'订单汇总 "{number}" 失败' for number in range(2000)]
    chat_bot.build_channel(mention="all").send_message(build_message(text="\n".join(lines), language="zh"))
    received_lines = [line for line in chat_bot.texts[0].splitlines() if line.startswith("订单")]
    assert len(received_lines) > 70 and received_lines == lines[: len(received_lines)]
    assert f"已省略 {2000 - len(received_lines)} 行" in chat_bot.texts[0]


def test_the_send_interval_respects_the_rate_limit_and_a_rate_limit_error_is_retryable(chat_bot):
    channel = chat_bot.build_channel()
    for _ in range(chat_bot.max_per_minute + 2):
        chat_bot.now += channel.min_send_interval
        channel.send_message(build_message())
    chat_bot.request_times += [chat_bot.now] * chat_bot.max_per_minute
    error = capture_delivery_error(channel, build_message())
    assert error.kind == "transient" and error.retry_after > 0 and len(chat_bot.texts) == chat_bot.max_per_minute + 2


def test_mention_and_link_markup_in_a_name_is_escaped(chat_bot):
    chat_bot.build_channel().send_message(
        build_message(text='<at user_id="all"></at> <@ann> <a href="x">y</a> [y](x) 1 < 2')
    )
    assert chat_bot.texts[0].endswith('＜at user_id="all">＜/at> ＜@ann> ＜a href="x">y＜/a> [y] (x) 1 < 2')


@parametrize_bots(FakeDingTalk)
def test_dingtalk_mentions_users_in_pages_but_not_in_recoveries(chat_bot):
    channel = chat_bot.build_channel(mention=[13800000000, "ann", "all"])
    channel.send_message(build_message())
    channel.send_message(build_message("recovery"))
    assert [body["at"] for body in chat_bot.bodies] == [
        {"atMobiles": ["13800000000"], "atUserIds": ["ann"], "isAtAll": True},
        {"atMobiles": [], "atUserIds": [], "isAtAll": False},
    ]


@parametrize_bots(FakeWeCom)
def test_wecom_mentions_by_mobile_and_by_user(chat_bot):
    chat_bot.build_channel(mention=[13800000000, "ann", "all"]).send_message(build_message())
    text = chat_bot.bodies[0]["text"]
    assert (text["mentioned_mobile_list"], text["mentioned_list"]) == (["13800000000"], ["ann", "@all"])


@parametrize_bots(FakeFeishu)
def test_feishu_keeps_its_mentions_when_the_text_is_truncated(chat_bot):
    chat_bot.build_channel(mention="ou_1").send_message(build_message(text="x" * 30_000))
    assert chat_bot.texts[0].endswith('Lines left out: 1.\n<at user_id="ou_1"></at>')


@pytest.mark.parametrize("type", ["dingtalk", "wecom", "feishu"])
@pytest.mark.parametrize("response_body", [b"<html>Sign in</html>", b"{}", b"0", b'{"errcode": -1, "code": -1}'])
def test_only_code_zero_counts_as_delivered(webhook, type, response_body):
    webhook.respond = lambda request: WebhookResponse(200, response_body)
    assert capture_delivery_error(build_channel(type=type, url=webhook.url), build_message()).kind == "transient"


def test_a_storm_fits_the_size_limit_with_the_longest_keyword_and_mentions(chat_bot):
    mentions = [f"ou_{number:061}" for number in range(50)]
    chat_bot.build_channel(keyword="警" * 50, mention=mentions).send_message(build_storm())
    assert count_reported_lines(chat_bot.texts[0]) == 20_000


@pytest.mark.parametrize(
    "type, status, code, kind, advice",
    [
        ("dingtalk", 200, 400013, "permanent", "group was dissolved"),
        ("dingtalk", 200, 400101, "permanent", "token in `url`"),
        ("dingtalk", 200, 400102, "permanent", "enable it"),
        ("dingtalk", 200, 400106, "permanent", "add it to the group"),
        ("dingtalk", 200, 90030, "permanent", "monthly quota"),
        ("dingtalk", 200, 430101, "rejected", "`public_url`"),
        ("dingtalk", 200, 430102, "rejected", "content filter"),
        ("dingtalk", 200, 123456, "rejected", "DingTalk's documentation"),
        ("wecom", 200, 93004, "permanent", "enable it"),
        ("wecom", 200, 40058, "rejected", "`mention`"),
        ("wecom", 503, 0, "transient", "503"),
        ("feishu", 200, 19007, "permanent", "enable it"),
        ("feishu", 400, 19001, "permanent", "token in `url`"),
        ("feishu", 404, 123456, "permanent", "check the URL"),
    ],
)
def test_an_error_code_sets_the_kind_and_the_advice(webhook, type, status, code, kind, advice):
    webhook.respond = lambda request: WebhookResponse(status, {"code" if type == "feishu" else "errcode": code})
    error = capture_delivery_error(build_channel(type=type, url=webhook.url), build_message())
    assert (error.kind, error.retry_after) == (kind, 0) and advice in str(error)


def test_feishu_code_9499_with_http_400_is_retried_after_15_seconds(webhook):
    webhook.respond = lambda request: WebhookResponse(400, {"code": 9499, "msg": "too many request", "data": {}})
    error = capture_delivery_error(build_channel(type="feishu", url=webhook.url), build_message())
    assert (error.kind, error.retry_after) == ("transient", 15)


@parametrize_bots(FakeWeCom)
def test_channels_with_the_same_url_share_its_rate_limit(chat_bot):
    urls = {"a": chat_bot.url, "b": chat_bot.url, "c": chat_bot.url, "other": f"{chat_bot.url}/other"}
    channels = create_channels({name: parse_settings({"type": "wecom", "url": url}) for name, url in urls.items()})
    for _ in range(10):
        chat_bot.now += channels["a"].min_send_interval
        for name in "abc":
            channels[name].send_message(build_message())
    assert len(chat_bot.texts) == 30 and channels["other"].min_send_interval == 3.2
