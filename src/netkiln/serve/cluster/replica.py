"""The deployment: the HTTP application over a core, with the life cycle that Ray Serve expects."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve
from starlette.routing import Router

from netkiln.base.errors import ModelError
from netkiln.base.limits import MAX_THREADS
from netkiln.serve.cluster.arguments import Arguments
from netkiln.serve.cluster.core import ReplicaCore
from netkiln.serve.cluster.loopback import LOOPBACK, LoopbackPatch
from netkiln.serve.http.app import App
from netkiln.serve.http.routes import Routes
from netkiln.serve.token_file import read_token

_ONGOING_REQUESTS = 64  # Ray's default of 5 would leave dynamic batching little to join


def bind(arguments: Arguments) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="netkiln",
        num_replicas=arguments.replicas,
        max_ongoing_requests=_ONGOING_REQUESTS,
        ray_actor_options={"num_cpus": arguments.threads},
    )
    return deployment.bind(arguments)


class Replica:
    async def __init__(self, arguments: Arguments) -> None:  # type: ignore[misc]  # Ray awaits it
        logging.getLogger("netkiln.serve").parent = logging.getLogger("ray.serve")
        self._patch = LoopbackPatch() if ray.util.get_node_ip_address() == LOOPBACK else None
        context = ray.get_runtime_context()
        # Ray copies a working directory to each node, and starts the replica in the copy.
        folder = Path.cwd() if context.runtime_env.get("working_dir") else arguments.folder
        repositories = [folder / each.expanduser() for each in arguments.options.repositories]
        threads = min(max(1, int(context.get_assigned_resources().get("CPU", 1))), MAX_THREADS)
        self._core = ReplicaCore(replace(arguments.options, repositories=repositories, threads=threads))
        node_token = read_token(None)
        self._settings = replace(arguments.settings, token=arguments.settings.token or node_token)
        await self._core.start()

    def __serve_build_asgi_app__(self) -> Any:
        """The router only answers the lifespan messages, which Ray insists on."""
        return Router(default=App(Routes(self._core).find, self._settings))

    async def check_health(self) -> None:
        if self._patch:
            self._patch.check()
        if broken := [model.name for model in self._core.catalog.models() if not model.is_ready]:
            raise ModelError(f"these models are not ready: {', '.join(broken)}")

    async def __del__(self) -> None:
        if hasattr(self, "_core"):  # the constructor may have failed before it
            await self._core.stop()
