"""These tests run on the cluster of `cluster.sh`, and only with TOKPREP_TEST_CLUSTER=1.

They mostly wait. Each of pytest's processes starts a cluster of its own, so several can wait side by side.
"""

import os
import sys
import uuid
from pathlib import Path

import pytest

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
