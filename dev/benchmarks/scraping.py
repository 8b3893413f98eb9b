"""A client that scrapes `/metrics` as Prometheus does."""

import gzip
import re
import time
from typing import NamedTuple

import httpx

TOKEN = "token of the benchmarks"

client = httpx.Client(
    timeout=600, trust_env=False, headers={"Accept-Encoding": "gzip", "Authorization": f"Bearer {TOKEN}"}
)


class ScrapeResult(NamedTuple):
    seconds: float  # until the last byte, excluding decompression
    body: bytes
    is_compressed: bool

    @property
    def text(self) -> str:
        return (gzip.decompress(self.body) if self.is_compressed else self.body).decode()

    @property
    def series_count(self) -> int:
        return sum(not line.startswith("#") for line in self.text.splitlines())


def scrape_metrics(url: str) -> ScrapeResult:
    start_time = time.perf_counter()
    with client.stream("GET", url) as response:
        body = b"".join(response.raise_for_status().iter_raw())
    return ScrapeResult(time.perf_counter() - start_time, body, response.headers.get("Content-Encoding") == "gzip")


def sum_samples(text: str, name: str, label: str = "") -> float:
    """Return the sum of the samples of metric `name` that have `label`."""
    return sum(map(float, re.findall(rf"^{name}\{{.*{label}.*\}} (\S+)$", text, re.MULTILINE)))
