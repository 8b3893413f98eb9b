"""A fake of the Grafana HTTP endpoints that provisioning uses, with their documented error responses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from dev.testing.servers import HOST

ROLE_LEVELS_BY_TOKEN = {"glsa_viewer": 0, "glsa_editor": 1, "glsa_admin": 2}


class FakeGrafana(ThreadingHTTPServer):
    def __init__(self, sub_path):
        super().__init__((HOST, 0), _FakeGrafanaHandler)
        self.sub_path, self.url = sub_path, f"http://{HOST}:{self.server_port}{sub_path}"
        self.folders, self.dashboards, self.data_sources = {}, {}, {}
        self.writes = []
        self.has_login_proxy = False
        self.conflict_status = 409  # 412 in some Grafana versions

    def build_response(self, method, path, token, body):
        if self.has_login_proxy:
            return 200, "<html>Sign in</html>"
        if not path.startswith(f"{self.sub_path}/api/"):
            return 404, {"message": "Not found"}
        route = path.removeprefix(f"{self.sub_path}/api/").split("/")
        if token not in ROLE_LEVELS_BY_TOKEN:
            return 401, {"message": "Invalid API key"}
        if ROLE_LEVELS_BY_TOKEN[token] < (2 if route[0] == "datasources" else method != "GET"):
            return 403, {"message": "You'll need additional permissions to perform this action."}
        if method != "GET":
            self.writes.append(path)
        match method, route:
            case "GET", ["folders", uid] if uid in self.folders:
                return 200, self.folders[uid]
            case "GET", ["folders", _] if token != "glsa_admin":  # as in Grafana 13; earlier versions return 404
                return 403, {"message": "Permissions needed: folders:read"}
            case "GET", ["dashboards", "uid", uid] if uid in self.dashboards:
                return 200, self.dashboards[uid]
            case "GET", ["datasources"]:
                return 200, list(self.data_sources.values())
            case "POST", ["folders"]:
                return self._create_folder(body)
            case "POST", ["dashboards", "db"]:
                return self._save_dashboard(body)
            case "POST", ["datasources"] if body["uid"] in self.data_sources:
                return 409, {"message": "data source with the same name already exists"}
            case ("POST", ["datasources"]) | ("PUT", ["datasources", "uid", _]):
                self.data_sources[body["uid"]] = body | {"id": 1}
                return 200, {"id": 1, "datasource": body}
        return 404, {"message": "Not found"}

    def _create_folder(self, folder):
        if folder["uid"] in self.folders or folder["title"] in [
            existing["title"] for existing in self.folders.values()
        ]:
            return self.conflict_status, {"message": "a folder with the same name already exists"}
        self.folders[folder["uid"]] = folder
        return 200, folder

    def _save_dashboard(self, body):
        dashboard = body["dashboard"]
        existing = self.dashboards.get(uid := dashboard["uid"])
        if len(uid) > 40 or not dashboard["title"] or body["folderUid"] not in self.folders:
            return 400, {"message": "bad request data"}
        if dashboard.get("id"):
            return 404, {"message": "Dashboard not found"}
        if existing and existing["meta"]["provisioned"]:
            return 400, {"message": "Cannot save provisioned dashboard"}
        if existing and not body.get("overwrite"):
            return 412, {"status": "version-mismatch"}
        saved = dashboard | {"id": 7, "version": existing["dashboard"]["version"] + 1 if existing else 1}
        self.dashboards[uid] = {"dashboard": saved, "meta": {"folderUid": body["folderUid"], "provisioned": False}}
        return 200, {"uid": uid, "status": "success"}


class _FakeGrafanaHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, response = self.server.build_response(self.command, self.path, token, body)
        is_html = isinstance(response, str)
        content = (response if is_html else json.dumps(response)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if is_html else "application/json")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def run_fake_grafana(sub_path="", tls=None):
    with FakeGrafana(sub_path) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http:", "https:")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
