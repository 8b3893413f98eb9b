"""A client for the HTTP API of Azkaban's web server."""

import io
import zipfile

import httpx


class AzkabanError(Exception):
    pass


class AzkabanClient:
    def __init__(self, base_url, username, password):
        self._http = httpx.Client(base_url=base_url, timeout=120, trust_env=False)
        response = self._send_post_request("/", action="login", username=username, password=password)
        self._http.cookies.set("azkaban.browser.session.id", response["session.id"])

    def close(self):
        self._http.close()

    def create_project(self, project, files):
        """Create `project`, upload `files` (a mapping of file name to text) as its archive, and return its id."""
        self._send_post_request("/manager", action="create", name=project, description="healthmon live test")
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as zip_file:
            for file_name, text in files.items():
                zip_file.writestr(file_name, text)
        upload = {"file": (f"{project}.zip", archive.getvalue(), "application/zip")}
        return int(self._send_post_request("/manager", files=upload, ajax="upload", project=project)["projectId"])

    def schedule_cron(self, project, flow, cron_expression, **options):
        """Return the id of the new schedule. `options` are Azkaban's execution options."""
        parameters = {"projectName": project, "flow": flow, "cronExpression": cron_expression, **options}
        return self._send_post_request("/schedule", ajax="scheduleCronFlow", **parameters)["scheduleId"]

    def schedule_period(self, project, project_id, flow, first_fire_time, period):
        """Return the id of the new schedule. `first_fire_time` is a datetime in UTC."""
        half_day = "am" if first_fire_time.hour < 12 else "pm"
        parameters = {"projectName": project, "projectId": project_id, "flow": flow, "period": period}
        parameters["scheduleDate"] = f"{first_fire_time:%m/%d/%Y}"
        parameters["scheduleTime"] = f"{first_fire_time:%I,%M},{half_day},UTC"
        return self._send_post_request("/schedule", ajax="scheduleFlow", is_recurring="on", **parameters)["scheduleId"]

    def set_killing_sla(self, schedule_id, minutes, job=""):
        """Kill `job`, or the whole execution if `job` is empty, unless it finishes within `minutes`."""
        settings = {"settings[0]": f"{job},FINISH,00:{minutes:02},false,true", "slaEmails": "data@example.com"}
        self._send_post_request("/schedule", ajax="setSla", scheduleId=schedule_id, **settings)

    def remove_schedule(self, schedule_id):
        self._send_post_request("/schedule", action="removeSched", scheduleId=schedule_id)

    def lock_flow(self, project, flow):
        self._send_get_request("/manager", ajax="setFlowLock", project=project, flowName=flow, isLocked="true")

    def execute_flow(self, project, flow, **options):
        """Return the id of the new execution."""
        return self._send_get_request("/executor", ajax="executeFlow", project=project, flow=flow, **options)["execid"]

    def kill_execution(self, execution_id):
        self._send_get_request("/executor", ajax="cancelFlow", execid=execution_id)

    def pause_execution(self, execution_id):
        self._send_get_request("/executor", ajax="pauseFlow", execid=execution_id)

    def retry_failed_jobs(self, execution_id):
        self._send_get_request("/executor", ajax="retryFailedJobs", execid=execution_id)

    def list_execution_ids(self, project, flow):
        response = self._send_get_request(
            "/manager", ajax="fetchFlowExecutions", project=project, flow=flow, start=0, length=100
        )
        return sorted(execution["execId"] for execution in response["executions"])

    def get_execution(self, execution_id):
        return self._send_get_request("/executor", ajax="fetchexecflow", execid=execution_id)

    def _send_get_request(self, path, **parameters):
        return _parse_response(self._http.get(path, params=parameters))

    def _send_post_request(self, path, files=None, **fields):
        return _parse_response(self._http.post(path, data=fields, files=files))


def _parse_response(response):
    """Return the JSON body of `response`. Azkaban reports most errors in a body with HTTP status 200."""
    response.raise_for_status()
    body = response.json() if response.content else {}
    if "error" in body or body.get("status") == "error":
        raise AzkabanError(f"{response.request.method} {response.url} failed: {body}")
    return body
