"""Ray nodes on 127.0.0.1 that contact no other host, for checks. As a program, it keeps them until its input closes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that reports are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a node is 127.0.0.1, and not the route to a public name server
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # on a busy machine, Ray gives up on a proxy that is still starting
}


@contextmanager
def local_cluster(
    nodes: int, python: str | Path = sys.executable, inherited: Mapping[str, str] = os.environ
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the id of the process that all of Ray's descend from, and the environment in which a command finds it."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks three clouds' metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {name: value for name, value in inherited.items() if not name.startswith("RAY_")}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # a dozen processes import Ray
        variables |= SETTINGS | {"HOME": home, "RAY_TMPDIR": home}
        command, pipe = [python, "-P", __file__, str(nodes)], subprocess.PIPE
        with subprocess.Popen(command, env=variables, cwd=home, text=True, stdin=pipe, stdout=pipe) as process:
            address = next((line.split()[1] for line in process.stdout if line.startswith("address ")), None)
            if address is None:
                raise RuntimeError("the cluster did not start")
            yield process.pid, variables | {"RAY_ADDRESS": address}


def main() -> None:
    from ray.cluster_utils import Cluster

    if any(os.environ.get(name) != value for name, value in SETTINGS.items()):
        sys.exit("local_cluster() starts this program, with the settings that keep Ray on this machine")
    cluster = Cluster()
    try:
        for _ in range(int(sys.argv[1])):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        print("address", cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
