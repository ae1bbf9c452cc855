"""Two Ray nodes on this machine's loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from audit import stand_in
from audit.stand_in import ended, lines, until

from kernelvet.audit import store
from kernelvet.audit.cluster import Cluster
from kernelvet.errors import UsageError

pytestmark = pytest.mark.full

NODES = """
import time
from ray.cluster_utils import Cluster
cluster = Cluster()
each = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, object_store_memory=10**8, include_dashboard=False)
nodes = [cluster.add_node(**each) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
time.sleep(1800)
"""


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    home = Path(tempfile.mkdtemp())  # A socket's path must be short.
    # Without this file Ray asks which cloud it is in, even with its usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    variables = os.environ | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONPATH": stand_in.TESTS,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
        "RAY_health_check_period_ms": "500",
    }
    with psutil.Popen([sys.executable, "-c", NODES], env=variables, stdout=subprocess.PIPE, text=True) as owner:
        try:
            address, *raylets = next(line for line in owner.stdout if line.startswith("127.0.0.1:")).split()
            yield address, [psutil.Process(int(pid)) for pid in raylets], variables
        finally:
            kill([*owner.children(recursive=True), owner])
    shutil.rmtree(home, ignore_errors=True)


def test_a_killed_worker_and_a_killed_node_lose_no_row_and_double_none(cluster, tmp_path):
    address, (head, second), variables = cluster

    def rows():
        return list(store.rows(tmp_path)) if (tmp_path / store.RESULTS).exists() else []

    def actor(node):
        found = (process for process in node.children(recursive=True) if not ended(process))
        return next(process for process in found if process.name().startswith("ray::_Actor"))

    def workers(count):
        return until(lambda: audit.poll() is not None or len({row["worker"] for row in rows()}) >= count)

    command = [sys.executable, "-m", stand_in.NAME, tmp_path, "200", "0.4", address]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as audit:
        try:
            workers(2)
            orphans = actor(head).children(recursive=True)
            actor(head).kill()
            workers(3)
            before, theirs = rows(), actor(second).children(recursive=True)
            kill([second, *(process for process in second.children(recursive=True) if process not in theirs)])
            assert audit.communicate(timeout=600)[0].endswith("None 200 0\n")
        finally:
            audit.kill()
    assert len(before) < 200 and lines(tmp_path)[: len(before)] == before
    assert sorted(row["id"] for row in lines(tmp_path) if "verdict" in row) == sorted(f"k{n}" for n in range(200))
    until(lambda: all(map(ended, orphans + theirs)))


def test_an_address_with_no_cluster_is_refused():
    pytest.importorskip("ray")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="cannot join"):
            Cluster(f"127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(UsageError, match="HOST:PORT"):
        Cluster("no-port")
