"""The application factory, which serves each view both as a page and as JSON."""

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount

from healthmon.web import actions
from healthmon.web.backend import WebBackend
from healthmon.web.probes import build_probe_routes
from healthmon.web.routing import RouteFactory
from healthmon.web.views import deadlines, digests, incidents, outbox, overview, silences, workflow, workflows

MAX_BODY_BYTES = 16_384

_VIEWS = (
    ("/", "/overview", overview.build_overview_view),
    ("/incidents", "/incidents", incidents.build_incidents_view),
    ("/incidents/{id}", "/incidents/{id}", incidents.build_incident_view),
    ("/workflows", "/workflows", workflows.build_workflows_view),
    (
        "/workflow",
        "/workflow",
        workflow.build_workflow_view,
    ),  # a key may contain any character, so it is a query parameter
    ("/deadlines", "/deadlines", deadlines.build_deadlines_view),
    ("/digests", "/digests", digests.build_digests_view),
    ("/digests/{id}", "/digests/{id}", digests.build_digest_view),
    ("/silences", "/silences", silences.build_silences_view),
    ("/outbox", "/outbox", outbox.build_outbox_view),
)
_ACTIONS = (
    ("/incidents/{id}/ack", actions.acknowledge_incident, "/incidents/{id}"),
    ("/silences", actions.create_silence, "/silences"),
    ("/silences/{id}/end", actions.end_silence, "/silences"),
    ("/outbox/retry", actions.retry_deliveries, "/outbox"),
    ("/outbox/drop", actions.drop_deliveries, "/outbox"),
)


def create_app(backend: WebBackend) -> Starlette:
    route_factory = RouteFactory(backend)
    routes: list[BaseRoute] = [route_factory.add_probe_checks(route) for route in build_probe_routes(backend)]
    for page_path, api_path, view in _VIEWS:
        routes += [
            route_factory.build_page_route(page_path, view),
            route_factory.build_api_route("GET", api_path, view),
        ]
    for path, action, redirect_path in _ACTIONS:
        routes += [
            route_factory.build_form_route(path, action, redirect_path),
            route_factory.build_api_route("POST", path, action),
        ]
    routes += [
        route_factory.build_route("GET", "/digests/{id}/mail", digests.serve_digest_html),
        route_factory.build_route("GET", "/digests/{id}/csv", digests.serve_digest_csv),
        route_factory.build_page_route("/ack/{token}", incidents.build_linked_view, is_public=True),
        route_factory.build_form_route(
            "/ack/{token}", actions.acknowledge_linked_incidents, "/ack/{token}", is_public=True
        ),
        *route_factory.build_session_routes(),
    ]
    if prefix := route_factory.access.prefix:  # a reverse proxy may or may not strip the prefix
        routes += [
            route_factory.build_page_route(prefix, overview.build_overview_view),
            Mount(prefix, routes=list(routes)),
        ]
    app = Starlette(
        routes=routes, exception_handlers={404: route_factory.handle_not_found}, max_body_size=MAX_BODY_BYTES
    )
    app.router.redirect_slashes = False  # such a redirect would trust the Host header
    return app
