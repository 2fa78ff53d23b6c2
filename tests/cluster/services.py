"""Real servers on loopback, and a relay through which a test can watch, stall or cut their traffic."""

import itertools
import json
import os
import random
import re
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pyarrow import fs

HOST, BUCKET = "127.0.0.1", "unireco"
KEY, SECRET = "key-of-the-tests", "secret-of-the-tests"
PATIENCE_SECONDS = 500
_ports = itertools.count(random.randrange(20_000, 32_000))  # below those that the system gives to clients


def free_port():
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port


def wait_for(condition, *processes):
    """The first true value of `condition()`. Fails, with their logs, if one of the processes ends first."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        alive = all(process.popen.poll() is None for process in processes)
        with suppress(OSError):
            if value := condition():
                return value
        assert alive and time.monotonic() < deadline, "\n".join(process.output()[-5000:] for process in processes)
        time.sleep(0.1)


class Process:
    """A program that writes to a log, and ends with its block."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def output(self):
        return self.log.read_text()

    def wait(self):
        wait_for(lambda: self.popen.poll() is not None, self)
        return self.popen.returncode

    def family(self):
        if self.popen.poll() is not None:
            return []
        root = psutil.Process(self.popen.pid)
        return [root, *root.children(recursive=True)]

    def kill(self):
        """As a power cut would: it and all that it started, with no time to tidy up."""
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    end(process)
        self.popen.wait()


@contextmanager
def seaweedfs(folder):
    """Yield the port of an S3 server that has BUCKET, and wants KEY and SECRET."""
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ports | {
        "ip": HOST,
        "dir": folder,
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with Process(command, folder / "log", cwd=folder) as server:
        wait_for(lambda: _answers(ports["s3.port"], "/healthz"), server)
        endpoint = f"http://{HOST}:{ports['s3.port']}"
        store = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
        )
        wait_for(lambda: store.create_dir(BUCKET) is None, server)
        yield ports["s3.port"]


@contextmanager
def gcs_emulator(folder):
    """Yield the port of an emulator of Google Cloud Storage that has BUCKET, and wants no credentials."""
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("gcs_emulator.py"), HOST, port, BUCKET]
    with Process(command, folder / "log", cwd=folder) as server:
        wait_for(lambda: _answers(port, "/"), server)
        yield port


@contextmanager
def postgresql(folder):
    """Yield the URI of an empty database."""
    port, options = free_port(), {"cwd": folder}
    if os.getuid() == 0:  # PostgreSQL refuses to run as root
        shutil.chown(folder, "nobody")
        options["user"] = "nobody"
    with Process(["initdb", "-D", "data", "-U", "mlflow", "-A", "trust", "-N"], folder / "log", **options) as init:
        assert init.wait() == 0, init.output()
    with Process(
        ["postgres", "-D", "data", "-h", HOST, "-p", port, "-k", "", "-F"], folder / "log", **options
    ) as server:
        wait_for(lambda: "ready" in (folder / "data/postmaster.pid").read_text(), server)
        yield f"postgresql+psycopg2://mlflow@{HOST}:{port}/postgres"


@contextmanager
def mlflow_server(folder, database):
    """Yield its port."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", port, "--workers", 1]
    command += ["--backend-store-uri", database, "--artifacts-destination", folder / "artifacts"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Process(command, folder / "log", cwd=folder, env=environment) as server:
        wait_for(lambda: _answers(port, "/health"), server)
        yield port


def _answers(port, path):
    with urllib.request.urlopen(f"http://{HOST}:{port}{path}", timeout=10):
        return True


class Relay(socketserver.ThreadingTCPServer):
    """The network between a client and an HTTP server. `requests` has a "METHOD /path" for each that was sent."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.port, self.url = port, f"http://{HOST}:{self.server_address[1]}"
        self.requests, self.held, self.dropped = [], [], 0
        self.is_cut, self.stalled = False, None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.is_cut, self.stalled = True, None
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection((HOST, self.port)) as server:
            while True:
                ready = select.select([client, server], [], [])[0][0]
                if not (data := ready.recv(2**16)):
                    return
                if ready is client and (line := re.match(rb"([A-Z]+ /\S*) HTTP/", data)):
                    self._admit(line[1].decode())
                if self.is_cut:
                    self.dropped += 1
                    return
                (server if ready is client else client).sendall(data)

    def _admit(self, request):
        """A request that matches the pattern `stalled` waits here, unanswered, until that changes."""
        self.requests.append(request)
        if (pattern := self.stalled) and re.search(pattern, request):
            self.held.append(request)
            while self.stalled == pattern:
                time.sleep(0.02)
