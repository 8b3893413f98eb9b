"""The client that installs the dashboards through Grafana's HTTP API.

Only `healthmon grafana provision` imports this module.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx
from socksio import SOCKSError

from healthmon.errors import HealthmonError
from healthmon.export.bundle import DATA_SOURCE_UID, FOLDER_UID, Dashboard, build_data_source, load_dashboards
from healthmon.transport.proxies import select_proxy

_TIMEOUT_SECONDS = 15.0
_WRONG_URL_HINT = "set --url to Grafana's base URL, including any sub-path"
_SERVER_ASSIGNED_KEYS = ("id", "version")


class GrafanaError(HealthmonError):
    """Grafana is unreachable or rejected a request."""


class GrafanaProvisioner:
    def __init__(self, url: str, token: str, ca_file: Path | None = None) -> None:
        self._api_url, self._headers = f"{url.rstrip('/')}/api", {"Authorization": f"Bearer {token}"}
        try:
            self._tls_context = ssl.create_default_context(cafile=ca_file)
        except OSError:
            raise GrafanaError(f"--ca-file: cannot load {ca_file}; expected a CA certificate in PEM format") from None

    def provision_resources(self, folder_title: str, prometheus_url: str | None) -> Iterator[tuple[str, str]]:
        """Create or update each resource, and yield its name and outcome. Up-to-date resources are not written."""
        data_source = None
        if prometheus_url:
            with _translate_errors("set up the data source", "Admin role, or omit --prometheus"):
                data_source, outcome = self._ensure_data_source(prometheus_url)
            yield f"data source {data_source}", outcome
        with _translate_errors("set up the folder"):
            title, outcome = self._ensure_folder(folder_title)
        yield f"folder {title}", outcome
        for dashboard in load_dashboards(data_source):
            with _translate_errors(f"save the dashboard {dashboard['uid']}"):
                outcome = self._ensure_dashboard(dashboard)
            yield f"dashboard {dashboard['title']}", outcome

    def _ensure_data_source(self, url: str) -> tuple[str, str]:
        """Return the uid and outcome of the data source for `url`, creating or updating it if necessary.

        Another data source with that URL is reused unmodified, because it may contain credentials.
        """
        data_sources, expected = self._send_request("GET", "datasources", "uid"), build_data_source(url)
        matching_uids = [
            data_source["uid"]
            for data_source in data_sources
            if data_source["type"] == "prometheus" and data_source["url"].rstrip("/") == url.rstrip("/")
        ]
        if matching_uids and DATA_SOURCE_UID not in matching_uids:
            return matching_uids[0], "unchanged"
        managed = next((data_source for data_source in data_sources if data_source["uid"] == DATA_SOURCE_UID), None)
        if managed is None:
            self._send_request("POST", "datasources", "id", expected)
            return DATA_SOURCE_UID, "created"
        json_data = expected["jsonData"] | (managed.get("jsonData") or {})  # a user's `timeInterval` is kept
        if matching_uids and json_data == managed.get("jsonData"):
            return DATA_SOURCE_UID, "unchanged"
        payload = managed | {"url": url, "jsonData": json_data}
        self._send_request("PUT", f"datasources/uid/{DATA_SOURCE_UID}", "id", payload)
        return DATA_SOURCE_UID, "updated"

    def _ensure_folder(self, title: str) -> tuple[str, str]:
        """Create the Grafana folder if it is missing, and return its title and outcome. A changed title is kept."""
        if existing := self._find_resource(f"folders/{FOLDER_UID}", "uid"):
            return existing["title"], "unchanged"
        try:
            self._send_request("POST", "folders", "uid", {"title": title, "uid": FOLDER_UID})
        except httpx.HTTPStatusError as error:
            if error.response.status_code not in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED):
                raise
            if existing := self._find_resource(f"folders/{FOLDER_UID}", "uid"):  # created concurrently
                return existing["title"], "unchanged"
            raise GrafanaError(
                f"Grafana already has another folder named {title!r}, or the service account cannot read the folder "
                f"{FOLDER_UID!r}; set a different title with --folder, or grant Edit permission on that folder"
            ) from None
        return title, "created"

    def _ensure_dashboard(self, dashboard: Dashboard) -> str:
        existing = self._find_resource(f"dashboards/uid/{dashboard['uid']}", "dashboard")
        if (
            existing
            and existing["meta"].get("folderUid") == FOLDER_UID
            and _is_same_dashboard(existing["dashboard"], dashboard)
        ):
            return "unchanged"
        if existing and existing["meta"].get("provisioned"):
            raise GrafanaError(
                f"dashboard {dashboard['uid']!r} is provisioned from a file and is read-only in Grafana's API; "
                "update it with `healthmon grafana files`"
            )
        payload = {"dashboard": dashboard, "folderUid": FOLDER_UID, "overwrite": True, "message": "From healthmon"}
        self._send_request("POST", "dashboards/db", "uid", payload)
        return "updated" if existing else "created"

    def _find_resource(self, path: str, required_key: str) -> Any:
        """Return the resource at `path`, or None if it does not exist or is not readable.

        Grafana 13 responds to a role other than Admin with 403 if a folder does not exist. If the role is insufficient,
        the write that follows fails.
        """
        try:
            return self._send_request("GET", path, required_key)
        except httpx.HTTPStatusError as error:
            if error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                return None
            raise

    def _send_request(self, method: str, path: str, required_key: str, payload: object = None) -> Any:
        """Return the response's JSON: an object with `required_key`, or a list of such objects.

        The key is checked because a login proxy responds to every request with status 200.
        """
        response = httpx.request(
            method,
            f"{self._api_url}/{path}",
            json=payload,
            headers=self._headers,
            verify=self._tls_context,
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=True,
            proxy=select_proxy(self._api_url),
            trust_env=False,
        )
        body = _decode_json(response.raise_for_status())
        resources = body if isinstance(body, list) and path == "datasources" else [body]
        if not all(isinstance(resource, dict) and required_key in resource for resource in resources):
            raise GrafanaError(
                f"the response has no {required_key!r} field of Grafana's API and may be a login page; "
                + _WRONG_URL_HINT
            )
        return body


def _is_same_dashboard(installed: Dashboard, bundled: Dashboard) -> bool:
    return all(
        installed.get(key) == bundled.get(key)
        for key in (installed.keys() | bundled.keys()) - set(_SERVER_ASSIGNED_KEYS)
    )


def _decode_json(response: httpx.Response) -> Any:
    """Return the JSON body of `response`, or None if it has another format."""
    try:
        return response.json()
    except ValueError:
        return None


@contextmanager
def _translate_errors(action: str, role: str = "Editor role") -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException:
        raise GrafanaError(f"cannot {action}: the Grafana request timed out after {_TIMEOUT_SECONDS:g} s") from None
    except httpx.HTTPStatusError as error:
        status, body = error.response.status_code, _decode_json(error.response)
        server_message = body.get("message", "") if isinstance(body, dict) else ""
        hints_by_status: dict[int, str] = {
            HTTPStatus.UNAUTHORIZED: "set GRAFANA_TOKEN to a valid service account token",
            HTTPStatus.FORBIDDEN: f"give the service account the {role}",
            HTTPStatus.NOT_FOUND: _WRONG_URL_HINT,
        }
        reason = hints_by_status.get(status) or " ".join(str(server_message).split())[:200] or "see its log"
        raise GrafanaError(f"cannot {action}: Grafana returned HTTP {status}; {reason}") from None
    except (httpx.HTTPError, httpx.InvalidURL, SOCKSError, UnicodeError) as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        hint = "specify its CA certificate with --ca-file" if is_untrusted else "check --url and any proxy"
        raise GrafanaError(f"cannot connect to Grafana ({type(error).__name__}); {hint}") from None
