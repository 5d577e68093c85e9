"""These tests run on the cluster of `cluster.sh`, and only with TOKPREP_TEST_CLUSTER=1.

They mostly wait. Each of pytest's processes starts a cluster of its own, so several can wait side by side.
"""

import os
import re
import sys
import uuid
from pathlib import Path

import pytest

from tests.cluster.bucket import NAME
from tests.cluster.hosts import Cluster, Login
from tests.support import ROOT


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, _empty_cache):
    if not os.environ.get("TOKPREP_TEST_CLUSTER"):
        pytest.skip("needs root, `tests/cluster/cluster.sh install` and TOKPREP_TEST_CLUSTER=1")
    cache = Path(os.environ["TOKPREP_CACHE"])
    cache.mkdir(exist_ok=True)
    visible = [ROOT, Path(sys.prefix), Path(sys.base_prefix), cache]
    with Cluster(tmp_path_factory.mktemp("cluster"), visible).running() as cluster:
        yield cluster


@pytest.fixture
def login(cluster):
    """A user on the login host, in an empty folder of the shared file system."""
    login = Login(cluster, f"/srv/{uuid.uuid4().hex[:8]}")
    yield login
    login.run("scancel", "--me")


@pytest.fixture
def bucket(login):
    """The URL of an empty bucket, whose server runs on the login host. The user's commands and tasks can reach it."""
    server = login.start_program(sys.executable, "-m", "tests.cluster.bucket", "serve")
    server.wait_to_say(" is ready")
    endpoint = re.search(r"(\S+) is ready", server.said)[1]
    settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "DEFAULT_REGION": "us-east-1"}
    login.more_variables += [f"AWS_{key}={value}" for key, value in (settings | {"ENDPOINT_URL": endpoint}).items()]
    yield f"s3://{NAME}"
    server.signal("KILL")
    server.finish(ok=False)
