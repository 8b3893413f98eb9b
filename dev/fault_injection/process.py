"""A handle on one `healthmon serve` process, with its log and its HTTP endpoints."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Self

import httpx

from dev.fault_injection.launcher import SharedClockOffset
from dev.testing.servers import HOST, find_free_port

_ROOT = Path(__file__).parents[2]


class ServeProcess:
    """A `healthmon serve` subprocess that keeps its listen address and its log across restarts."""

    def __init__(
        self,
        directory: Path,
        config: Mapping[str, object],
        clock: SharedClockOffset | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._address = address = f"{HOST}:{find_free_port()}"
        self._config_path = path = directory / f"healthmon-{address.rpartition(':')[2]}.yaml"
        self._environment = {**os.environ, **(environment or {})}
        self._headers = {"Authorization": f"Bearer {config['token']}"} if "token" in config else {}
        self.write_config(config)
        module = ["dev.fault_injection.launcher", str(clock.path)] if clock else ["healthmon", "serve", "--config"]
        self._command = [sys.executable, "-m", *module, str(path)]
        self._client = httpx.Client(base_url=f"http://{address}", timeout=3, verify=False, trust_env=False)
        self.log: list[str] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)
        self._client.close()

    def write_config(self, config: Mapping[str, object]) -> None:
        self._config_path.write_text(json.dumps({**config, "listen": self._address}))

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, cwd=_ROOT, env=self._environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self._log_reader = threading.Thread(target=self._collect_log, args=[self.process.stdout])
        self._log_reader.start()

    def stop(self, signal_number: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(signal_number)
        return self.wait()

    def wait(self) -> int:
        """Wait for the process to exit, and return its exit status."""
        status = self.process.wait(30)
        self._log_reader.join()
        return status

    def get_http_status(self, path: str) -> int | None:
        """Return the HTTP status code of a GET of `path`, or None if there is no response."""
        response = self._fetch_response(path)
        return response.status_code if response else None

    def fetch_content(self, path: str) -> bytes:
        """Return the body of an authorized GET of `path`. Raise httpx.HTTPError unless it is 2xx or 404."""
        response = self._client.get(path, headers=self._headers, timeout=60)
        return (response if response.status_code == 404 else response.raise_for_status()).content

    def is_ready(self) -> bool:
        return self.get_http_status("/readyz") == 200

    def scrape_metrics(self) -> dict[str, float]:
        """Return the values of /metrics, keyed by the series text, or an empty dict if there is no response."""
        response = self._fetch_response("/metrics")
        samples = [line.rpartition(" ") for line in (response.text if response else "").splitlines() if line[0] != "#"]
        return {series.removesuffix("{}"): float(value) for series, _, value in samples}

    def is_leader(self) -> bool:
        return self.scrape_metrics().get("healthmon_on_duty") == 1

    def _fetch_response(self, path: str) -> httpx.Response | None:
        try:
            return self._client.get(path)
        except httpx.TransportError:
            return None

    def _collect_log(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                self.log.append(line)
