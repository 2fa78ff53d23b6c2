"""A Ray cluster of one-CPU nodes on loopback. As a program, this is `ray`, but lets a node join from 127.0.0.1."""

import itertools
import json
import os
import sys
import urllib.request
import uuid
from pathlib import Path

from cluster.services import HOST, Process, free_port, wait_for

CHECKOUT = Path(__file__).parents[2]


class Cluster:
    """If `hide` is a command prefix, such as `unshare`, nodes other than the head start under it."""

    def __init__(self, folder, hide):
        self.folder, self.hide, self.token = folder, hide, uuid.uuid4().hex
        self.head = self.node = None
        self.processes, self._logs = [], (folder / f"{number}.log" for number in itertools.count())
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or a head asks three clouds where it is
        self.environment = os.environ | {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(CHECKOUT / "tests"),
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback alone
            "RAY_health_check_period_ms": "500",  # a dead node is noticed sooner
            # For a busy machine
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_health_check_timeout_ms": "60000",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_worker_register_timeout_seconds": "300",
        }

    def start_head(self):
        self.address, self.dashboard = f"{HOST}:{free_port()}", f"http://{HOST}:{free_port()}"
        ports = ["--port", self.address.split(":")[-1], "--dashboard-port", self.dashboard.split(":")[-1]]
        self.head = self._start(["ray", "start", "--head", *ports, "--ray-client-server-port", free_port()])

    def start_node(self):
        ray = [*self.hide, sys.executable, "-m", "cluster.nodes"]
        self.node = self._start([*ray, "start", "--address", self.address])

    def kill_node(self):
        if self.node:
            self.node.kill()
        self.node = None

    def kill(self):
        for process in self.processes:
            process.kill()
        self.head = self.node = None

    def size(self):
        summary = self.get("/api/v0/nodes", self.token)["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in summary)

    def get(self, path, token):
        request = urllib.request.Request(self.dashboard + path, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)

    def submit(self, *command, checkout=False, **variables):
        """`ray job submit -- python -m COMMAND`, which follows the job's log and exits with 0 if it succeeded."""
        flags = ["--working-dir", "."] if checkout else []
        flags += ["--runtime-env-json", json.dumps({"env_vars": variables})] if variables else []
        client = Process(
            ["ray", "job", "submit", *flags, "--", "python", "-m", *command],
            next(self._logs),
            cwd=CHECKOUT if checkout else self.folder,
            env=self.environment | {"RAY_ADDRESS": self.dashboard, "PYTHONUNBUFFERED": "1"},
        )
        self.processes.append(client)
        return client

    def _start(self, command):
        command += ["--block", "--num-cpus", 1, "--num-gpus", 0, "--object-store-memory", 100_000_000]
        command += ["--min-worker-port", 0, "--max-worker-port", 0, "--include-log-monitor", "false"]
        for agent in ("dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent"):
            command += [f"--{agent}-port", free_port()]  # Ray would wait only 15 s for an agent to choose its own
        process = Process(command, next(self._logs), cwd=self.folder, env=self.environment)
        self.processes.append(process)
        wait_for(lambda: "Ray runtime started" in process.output(), process)
        return process


if __name__ == "__main__":
    # With clusters turned on by their variable, Ray would swap 127.0.0.1 for this machine's address on the network.
    from ray._private import ray_constants, services
    from ray.scripts.scripts import main

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: HOST
    main()
