"""A Ray cluster of several nodes on this machine's loopback, each with its own working folder."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from tailrace.engine.parallel import cluster

# Ray would take half a minute to give up on a node.
_QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


class Nodes:
    def __init__(self, folder):
        self.folder, self.cluster = folder, Cluster(shutdown_at_exit=True)

    @property
    def address(self):
        return self.cluster.address

    def add(self):
        home = Path(tempfile.mkdtemp(prefix="node", dir=self.folder))
        head = {} if self.cluster.head_node else {"_system_config": _QUICK}
        with contextlib.chdir(home):
            return self.cluster.add_node(include_dashboard=False, **head)

    def kill(self, node):
        self.cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def nodes(environment):
    """An empty cluster, under the settings that keep Tailrace's own Ray to this machine."""
    cluster.disconnect()
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (cluster.isolating_environment(Path(folder)) | environment).items():
            patch.setenv(name, value)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        made = Nodes(Path(folder))
        try:
            yield made
        finally:
            cluster.disconnect()
            made.cluster.shutdown()
