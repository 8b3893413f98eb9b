"""A client for the HTTP API behind XXL-JOB's console."""

import re

import httpx

PAGE_PARAMETERS = {"start": 0, "length": 1000, "offset": 0, "pagesize": 1000}


class AdminClient:
    """Parameters that were renamed between releases are sent under both names; the admin ignores the unknown one."""

    def __init__(self, url, username, password):
        self._http = httpx.Client(base_url=url, timeout=60, follow_redirects=True, trust_env=False)
        has_single_sign_on = self._http.get("/").url.path.endswith("/auth/login")
        self._send_post_request(
            "/auth/doLogin" if has_single_sign_on else "/login", userName=username, password=password
        )
        self.version = re.search(r"<b>XXL-JOB</b> ([0-9.]+)", self._http.get("/").text)[1]
        self._is_version_2 = self.version.startswith("2.")

    def close(self):
        self._http.close()

    def find_group(self, application_name):
        groups = self._list_rows("/jobgroup/pageList", appname=application_name)
        return next((group for group in groups if group["appname"] == application_name), None)

    def create_group(self, application_name, access_token):
        """Create a group whose executors register automatically, and return its id."""
        names = dict.fromkeys(("appname", "title", "name"), application_name)
        path = "/jobgroup/save" if self._is_version_2 else "/jobgroup/insert"
        self._send_post_request(path, **names, addressType=0, accessToken=access_token)
        return self.find_group(application_name)["id"]

    def create_job(self, group_id, name, handler, **fields):
        """Create a job whose schedule is stopped, and return its id. `fields` override the console's defaults."""
        defaults = {
            "author": "data-team",
            "scheduleType": "NONE",
            "misfireStrategy": "DO_NOTHING",
            "glueType": "BEAN",
            "executorRouteStrategy": "FIRST",
            "executorBlockStrategy": "SERIAL_EXECUTION",
            **dict.fromkeys(("alarmEmail", "scheduleConf", "executorParam", "childJobId"), ""),
        }
        identity = {"jobGroup": group_id, "jobDesc": name, "name": name, "executorHandler": handler}
        response = self._send_post_request(
            "/jobinfo/add" if self._is_version_2 else "/jobinfo/insert", **defaults | identity | fields
        )
        return int(response["content" if self._is_version_2 else "data"])

    def get_job(self, group_id, job_id):
        filters = dict.fromkeys(("jobDesc", "name", "executorHandler", "author"), "")
        jobs = self._list_rows("/jobinfo/pageList", jobGroup=group_id, triggerStatus=-1, **filters)
        return next(job for job in jobs if job["id"] == job_id)

    def start_schedule(self, job_id):
        self._send_post_request("/jobinfo/start", **{"id": job_id, "ids[]": job_id})

    def stop_schedule(self, job_id):
        self._send_post_request("/jobinfo/stop", **{"id": job_id, "ids[]": job_id})

    def trigger_job(self, job_id, executor_address=""):
        self._send_post_request("/jobinfo/trigger", id=job_id, executorParam="", addressList=executor_address)

    def kill_run(self, log_id):
        self._send_post_request("/joblog/logKill", id=log_id)

    def list_logs(self, group_id, job_id):
        """Return the log rows of `job_id`, oldest first."""
        logs = self._list_rows("/joblog/pageList", jobGroup=group_id, jobId=job_id, logStatus=-1, filterTime="")
        return sorted(logs, key=lambda log: log["id"])

    def get_page(self, url):
        """Return the HTML of the console page at `url`."""
        return self._http.get(url, follow_redirects=False).raise_for_status().text

    def _list_rows(self, path, **filters):
        rows = self._send_post_request(path, **PAGE_PARAMETERS, **filters)["data"]
        return rows if self._is_version_2 else rows["data"]

    def _send_post_request(self, path, **form):
        response = self._http.post(path, data=form).raise_for_status().json()
        if response.get("code", 200) != 200:
            raise RuntimeError(f"POST {path} returned code {response['code']}, expected 200: {response.get('msg')}")
        return response
