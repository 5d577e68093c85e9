"""Run SeaweedFS, a real S3 server, on loopback for the length of a test.

It needs the program `weed` on PATH: `micromamba create -p DIR -c conda-forge seaweedfs` puts it in DIR/bin.
"""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

WEED = shutil.which("weed")  # None if SeaweedFS is not installed, in which case its tests are skipped.

_HOST = "127.0.0.1"
_SERVICES = ("master", "volume", "filer", "s3")
_START_TIMEOUT_SECONDS = 120


@contextmanager
def seaweedfs(access_key: str = "testing", secret_key: str = "testing") -> Iterator[str]:
    """Start a server without buckets, and yield its URL once it accepts writes.

    The server checks signatures, and refuses all but the given keys.
    """
    if WEED is None:
        raise RuntimeError("SeaweedFS is not installed. Install it from conda-forge, and put `weed` on PATH.")
    with tempfile.TemporaryDirectory(prefix="weed") as name:
        folder = Path(name)
        user = {
            "name": "tests",
            "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        ports = _free_ports([f"{service}.{kind}" for service in _SERVICES for kind in ("port", "port.grpc")])
        url = f"http://{_HOST}:{ports['s3.port']}"
        log_path = folder / "log"
        with log_path.open("wb") as log:
            # The environment is replaced, since weed takes settings and keys from it and from the home folder.
            server = subprocess.Popen(
                [WEED, *_arguments(folder, ports)], cwd=folder, env={"HOME": name}, stdout=log, stderr=log
            )
        try:
            _wait_until_writable(server, _client(url, access_key, secret_key), log_path)
            yield url
        finally:
            server.kill()
            server.wait()
            for service in _SERVICES:  # No option moves these sockets into the folder.
                Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink(missing_ok=True)


def _arguments(folder: Path, ports: dict[str, int]) -> list[str]:
    return [
        f"-logdir={folder}",
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder / 'users.json'}",
        # By default it listens on the machine's outward address.
        f"-ip={_HOST}",
        f"-ip.bind={_HOST}",
        f"-s3.ip.bind={_HOST}",
        *(f"-{option}={port}" for option, port in ports.items()),
        f"-filer.localSocket={folder / 'filer.sock'}",
        f"-s3.localSocket={folder / 's3.sock'}",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.peers=none",  # A lone master need not wait for an election.
        # Each bucket takes several volumes. They are files that grow as they are filled.
        "-volume.max=5000",
        "-master.volumeSizeLimitMB=256",
        "-volume.minFreeSpace=100MiB",
    ]


def _free_ports(names: list[str]) -> dict[str, int]:
    """Give each name a different port that is free at this moment."""
    with ExitStack() as stack:
        sockets = {name: stack.enter_context(socket.create_server((_HOST, 0))) for name in names}
        return {name: listener.getsockname()[1] for name, listener in sockets.items()}


def _client(url: str, access_key: str, secret_key: str):
    session = boto3.Session(access_key, secret_key, region_name="us-east-1")
    return session.client("s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1}, proxies={}))


def _wait_until_writable(server: subprocess.Popen, client, log_path: Path) -> None:
    """Wait until an object can be stored, which is some time after the S3 port opens."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="ready")
            client.put_object(Bucket="ready", Key="ready", Body=b"ready")
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
        else:
            client.delete_object(Bucket="ready", Key="ready")
            client.delete_bucket(Bucket="ready")
            return
    raise RuntimeError(f"SeaweedFS did not start. Its log ends:\n{log_path.read_text()[-3000:]}")
