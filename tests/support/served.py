"""A real `rllib-lite serve`, with a Prefect home of its own."""

import contextlib
import os
import re
import signal
import subprocess

import httpx
import psutil
from ray_nodes import kill_tree
from runs import COMMAND, eventually
from victims import is_alive


class Api:
    """A Prefect server's REST API."""

    def __init__(self, address, password):
        self.address = address
        self.password = password
        self.http = httpx.Client(
            base_url=f"{address}/api", auth=tuple(password.split(":")), timeout=30
        )

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def deployment(self, name):
        return self.http.get(f"/deployments/name/{name}/{name}").json()

    def start(self, deployment, run_name=None, **parameters):
        path = f"/deployments/{self.deployment(deployment)['id']}/create_flow_run"
        named = {"name": run_name} if run_name else {}
        return self.post(path, parameters=parameters, **named)["id"]

    def subflows(self, flow_run):
        return self.post(
            "/flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [flow_run]}}
        )

    def flow_run(self, flow_run):
        return self.http.get(f"/flow_runs/{flow_run}").json()

    def logs(self, flow_run):
        return "\n".join(line["message"] for line in self.log_lines(flow_run))

    def log_lines(self, flow_run):
        return self.post("/logs/filter", logs={"flow_run_id": {"any_": [flow_run]}})

    def artifacts(self, flow_run):
        artifacts = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run]}})
        return {artifact["key"]: artifact["data"] for artifact in artifacts}

    def ended(self, flow_run, seconds=180):
        def state():
            current = self.flow_run(flow_run)["state"]
            return current["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and current

        return eventually(state, seconds, pause=0.5)


class Served(contextlib.AbstractContextManager):
    def __init__(self, folder, *arguments):
        self.folder = folder
        self.log = folder / "serve.log"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        self.env["PREFECT_HOME"] = str(folder / "prefect")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *arguments],
                cwd=folder,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            eventually(lambda: "Ctrl-C" in self.said or self.process.poll() is not None, 120)
            assert self.process.poll() is None, self.said
        except BaseException:
            self.__exit__()
            raise
        self.password_file = self.folder / "prefect/rllib-lite-password"
        address = re.search(r"http://\S+", self.said)[0]
        self.api = Api(address, self.password_file.read_text().strip())
        return self

    @property
    def said(self):
        return self.log.read_text()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def flow_processes(self):
        """The processes in which the runner executes flow runs."""
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if self._is_of_a_flow(child)]

    @staticmethod
    def _is_of_a_flow(process):
        with contextlib.suppress(psutil.Error):
            return "PREFECT__FLOW_RUN_ID" in process.environ()

    def wait_until_idle(self, seconds=30):
        """Wait until no flow run has a process, by when its log and its page are complete."""
        eventually(lambda: not self.flow_processes(), seconds, 0.2)

    def press_ctrl_c(self):
        family = self.family()
        os.killpg(self.process.pid, signal.SIGINT)
        assert self.process.wait(40) == 0, self.said
        eventually(lambda: not any(map(is_alive, family)), 10)
        assert "Traceback" not in self.said, self.said

    def __exit__(self, *_):
        if self.process.poll() is None:
            kill_tree(self.process)
