"""Drive healthmon through its config file, commands and HTTP endpoints at a fixed time, and collect the outputs."""

import gc
import io
import json
import re
import runpy
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from unittest.mock import patch
from urllib.parse import urlencode

import httpx

from dev.testing.servers import find_free_port
from tests.golden import adapter
from tests.golden.formatting import extract_metric_metadata, extract_page_text, format_json, format_metrics

TOKEN = "token of the golden tests"
LIST_PATHS = ("/overview", "/incidents", "/incidents?state=closed", "/workflows", "/deadlines", "/digests", "/silences")


def format_timestamp(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


class Driver:
    """One installation in `directory`. Commands and the service take `now` as the current time.

    With `data_only`, it omits the outputs that only render the same data again: tables, pages, HTML and Chinese.
    """

    def __init__(self, directory, config, now, *, data_only=False):
        self.now = now
        self._data_only = data_only
        self.client = None
        self.outputs = {}  # text by file name
        self.placeholders = {}  # by the random value that each replaces
        self._config_path = directory / "healthmon.yaml"
        self._config = {"public_url": "https://healthmon.example.com", "token": TOKEN, **config}
        self._run_jobs = None

    def add_output(self, name, text):
        self.outputs[name] = self.outputs.get(name, "") + text

    def run_command(self, *arguments, **config_overrides):
        """Run `healthmon *arguments` in this process, require exit status 0, and return its standard output."""
        self._write_config(config_overrides)
        stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
        gc_thresholds = gc.get_threshold()
        with ExitStack() as stack:
            stack.callback(gc.set_threshold, *gc_thresholds)
            stack.enter_context(patch.object(sys, "argv", ["healthmon", *arguments, "-c", str(self._config_path)]))
            stack.enter_context(self._freeze_time())
            stack.enter_context(redirect_stdout(stdout))
            stack.enter_context(redirect_stderr(stderr))
            try:
                runpy.run_module("healthmon", run_name="__main__")
            except SystemExit as system_exit:
                assert not system_exit.code, f"{arguments} exited with {system_exit.code}: {stderr.getvalue()}"
        stdout.flush()
        return self.replace_volatile_values(stdout.buffer.getvalue().decode())

    @contextmanager
    def run_service(self):
        self._write_config({"listen": f"127.0.0.1:{find_free_port()}"})
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with (
            self._freeze_time(),
            adapter.start_service(self._config_path, lambda: self.now) as (base_url, self._run_jobs),
            httpx.Client(base_url=base_url, headers=headers, trust_env=False, timeout=120) as self.client,
        ):
            yield

    def poll_sources(self, timestamp):
        self.now = float(timestamp)
        self._run_jobs()

    def get_json(self, path):
        return self.client.get(f"/api/v1{path}").raise_for_status().json()

    def post_json(self, path, body):
        return self.client.post(f"/api/v1{path}", json=body).raise_for_status().json()

    def collect_report(self, name, *options):
        self.add_output(f"{name}.json", format_json(json.loads(self.run_command("report", "--format=json", *options))))
        if not self._data_only:
            self.add_output(f"{name}.txt", self.run_command("report", "--all", *options))

    def collect_replay(self, since):
        arguments = "replay", "--since", format_timestamp(since)
        self.add_output("replay.json", format_json(json.loads(self.run_command(*arguments, "--format=json"))))
        if not self._data_only:
            self.add_output("replay.txt", self.run_command(*arguments))

    def collect_digests(self):
        """Collect the next digest of every team, in each language and format."""
        suffixes = {"text": "txt", "csv": "csv"} | ({} if self._data_only else {"html": "html"})
        for language in ("en",) if self._data_only else ("en", "zh"):
            teams = [{**team, "language": language} for team in self._config.get("teams", ())]
            for output_format, suffix in suffixes.items():
                text = self.run_command("digest", "--format", output_format, language=language, teams=teams)
                self.add_output(f"digest.{language}.{suffix}", text)

    def collect_metrics(self, *, with_metadata=False):
        exposition = self.client.get("/metrics").raise_for_status().text
        self.add_output("metrics.txt", format_metrics(exposition))
        if with_metadata:
            self.add_output("metrics-metadata.txt", extract_metric_metadata(exposition))

    def collect_views(self, name, paths):
        """Collect the API response and the page of each of `paths`, which are relative to /api/v1."""
        for path in paths:
            self.collect_responses(f"api-{name}.txt", [f"/api/v1{path}"])
            if not self._data_only:
                self.collect_responses(f"pages-{name}.txt", ["/" if path == "/overview" else path])

    def collect_responses(self, name, paths, **request_options):
        for path in paths:
            response = self.client.get(path, **request_options)
            media_type = response.headers["content-type"].partition(";")[0]
            body = self.replace_volatile_values(response.text)
            if media_type == "application/json":
                body = format_json(json.loads(body))
            elif media_type == "text/html":
                body = extract_page_text(body)
            heading = f"### GET {self.replace_volatile_values(path)} -> {response.status_code} {media_type}"
            self.add_output(name, f"{heading}\n{body}\n")

    def list_workflow_paths(self):
        """Return the path of each workflow's view, by workflow name, least healthy first."""
        return {
            row["workflow"]: "/workflow?" + urlencode({"source": row["source"], "key": row["key"]})
            for row in self.get_json("/workflows?sort=worst&size=500")["workflows"]
        }

    def list_incidents(self, state):
        return self.get_json(f"/incidents?state={state}&size=500")["incidents"]

    def replace_volatile_values(self, text):
        for value, placeholder in self.placeholders.items():
            text = text.replace(value, placeholder)
        # The error of an unreadable SQLite source contains its path, and is truncated depending on the path's length.
        text = re.sub(r'sqlite:///[^\n"<\\]*', "[source error]", text)
        # The store generates a random key to sign these links.
        return re.sub(r"/ack/[\w.-]+", "/ack/[token]", text)

    def _write_config(self, overrides):
        self._config_path.write_text(json.dumps(self._config | overrides, ensure_ascii=False), "utf-8")

    def _freeze_time(self):
        return patch("time.time", lambda: self.now)
