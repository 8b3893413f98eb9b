"""The unauthenticated endpoints for monitoring systems."""

from isal import igzip
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from healthmon.web.backend import WebBackend


def build_probe_routes(backend: WebBackend) -> list[Route]:
    async def serve_metrics(request: Request) -> Response:
        body, headers = (
            backend.get_compressed_metrics(),
            {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4, "Vary": "Accept-Encoding"},
        )
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(body, headers={**headers, "Content-Encoding": "gzip"})
        return Response(await run_in_threadpool(igzip.decompress, body), headers=headers)

    async def serve_liveness(request: Request) -> Response:
        # The health error identifies the store, so it is logged and omitted from this unauthenticated response.
        return (
            PlainTextResponse("unhealthy; see the log\n", 503)
            if backend.get_health_error()
            else PlainTextResponse("ok\n")
        )

    async def serve_readiness(request: Request) -> Response:
        return PlainTextResponse("ok\n") if backend.is_ready() else PlainTextResponse("not ready\n", 503)

    return [Route("/metrics", serve_metrics), Route("/healthz", serve_liveness), Route("/readyz", serve_readiness)]
