"""The benchmark of every web page on a generated fleet: `python -m dev.benchmarks.web_pages 20000`."""

import gc
import sys
import tempfile
import time
from statistics import median

import httpx

from dev.testing.large_fleet import LargeFleetFixture
from dev.testing.web_harness import serve_backend


def measure_page_times(large_fleet):
    """Print the median response time of each page. The fleet version changes before each request to bypass caches."""
    with (
        serve_backend(large_fleet.build_backend()) as address,
        httpx.Client(base_url=address, trust_env=False) as client,
    ):
        largest_incident = max(large_fleet.page_message.incidents, key=lambda summary: len(summary.affected))
        client.post("/api/v1/silences", json={"project": "project_3", "for": "1h"}).raise_for_status()
        digest_id = client.get("/api/v1/digests").json()["digests"][0]["id"]
        for path in (
            *(
                "/",
                "/incidents",
                f"/incidents/{largest_incident.id}",
                large_fleet.acknowledgement_link.removeprefix("http://localhost"),
            ),
            *("/workflows", "/workflows?q=job+1&sort=failure_rate", "/deadlines", "/silences", f"/digests/{digest_id}"),
            *(f"/workflow?source=generated&key={key}" for key in ("job_0", "hourly", "minutely")),
        ):
            durations = []
            for _ in range(5):
                large_fleet.context.fleet.version += 1
                start_time = time.perf_counter(), time.process_time()
                client.get(path).raise_for_status()
                durations.append((time.perf_counter() - start_time[0], time.process_time() - start_time[1]))
            wall_ms, cpu_ms = (1000 * median(samples) for samples in zip(*durations, strict=True))
            print(f"{wall_ms:5.0f} ms, {cpu_ms:4.0f} ms of CPU  {path[:50]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        gc.set_threshold(100_000, 20, 100)  # as `serve` does
        large_fleet = LargeFleetFixture(directory, int(sys.argv[1]))
        measure_page_times(large_fleet)
        large_fleet.close()
