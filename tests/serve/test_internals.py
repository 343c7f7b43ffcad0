"""A dependency that has lost a name which the server overrides or patches is refused, with its version."""

import asyncio
import importlib
import re
import sys
from importlib import metadata
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
import uvicorn
from uvicorn.protocols.http import httptools_impl

import netkiln as nk
from netkiln.serve import http as http_transport
from netkiln.serve.cluster.arguments import read_arguments
from netkiln.serve.http.connection import Connection, GuardedConnection
from netkiln.serve.http.listener import Listener

OVERRIDES = sorted(
    {
        (base.__name__, name)
        for ours, base in [
            (Connection, httptools_impl.HttpToolsProtocol),
            (GuardedConnection, httptools_impl.HttpToolsProtocol),
            (Listener, uvicorn.Server),
        ]
        for name in vars(ours)
        if name in vars(base) and not name.startswith("__") and not hasattr(asyncio.Protocol, name)
    }
)


def refusal(dependency, name):
    return pytest.raises(nk.Error, match=rf"{dependency} {re.escape(metadata.version(dependency))} has no \S*{name},")


@pytest.mark.parametrize(("owner", "name"), OVERRIDES)
def test_every_method_of_uvicorns_that_is_overridden_must_exist(monkeypatch, owner, name):
    monkeypatch.delattr(uvicorn.Server if owner == "Server" else httptools_impl.HttpToolsProtocol, name)
    with refusal("uvicorn", name):
        importlib.reload(http_transport)


def test_an_attribute_must_still_be_set_by_its_constructor(monkeypatch):
    monkeypatch.setattr(httptools_impl.RequestResponseCycle, "__init__", lambda self: None)
    with refusal("uvicorn", "disconnected"):
        importlib.reload(http_transport)


@pytest.fixture
def ray(monkeypatch, tmp_path):
    """A stand-in for Ray 9.9, which opens no port. `ray.start()` makes a replica."""
    (tmp_path / "ray-9.9.dist-info").mkdir()
    (tmp_path / "ray-9.9.dist-info" / "METADATA").write_text("Name: ray\nVersion: 9.9\n")
    (tmp_path / "models").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    names = ["ray", "ray.serve", "ray.serve._private", "ray.serve._private.replica", "starlette", "starlette.routing"]
    for name in names:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["starlette.routing"].Router = None
    ray = sys.modules["ray"]
    ray.private = sys.modules["ray.serve._private.replica"]
    ray.private.add_port_to_grpc_server = lambda server, address: address
    ray.util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    ray.get_runtime_context = lambda: SimpleNamespace(runtime_env={}, get_assigned_resources=dict)
    module = importlib.import_module("netkiln.serve.cluster.replica")
    monkeypatch.setattr(module, "logging", Mock())  # it would hand the server's log to Ray's for good

    def start():
        replica = object.__new__(type("Replica", (module.Replica,), {"__del__": lambda self: None}))
        asyncio.run(replica.__init__(read_arguments({"model_repository": tmp_path / "models"})))
        return replica

    ray.start = start
    yield ray
    del sys.modules[module.__name__], sys.modules["netkiln.serve.cluster"].replica


@pytest.mark.parametrize("address", ["[::]:7", "0.0.0.0:7"])
def test_a_local_replicas_port_stays_local(ray, address):
    replica = ray.start()
    assert ray.private.add_port_to_grpc_server(None, address) == "127.0.0.1:7"
    asyncio.run(replica.check_health())


def test_a_local_replica_does_not_start_without_the_function_to_patch(ray):
    del ray.private.add_port_to_grpc_server
    with pytest.raises(nk.Error, match=r"ray 9\.9 has no \S*add_port_to_grpc_server"):
        ray.start()
    del sys.modules["ray.serve._private.replica"]
    with pytest.raises(nk.Error, match=r"ray 9\.9 has no ray\.serve\._private\.replica,"):
        ray.start()


def test_a_local_replica_is_unhealthy_if_ray_went_round_the_patch(ray):
    with pytest.raises(nk.Error, match=r"ray 9\.9 does not open a replica's port through"):
        asyncio.run(ray.start().check_health())


def test_a_node_of_a_real_cluster_is_not_patched(ray):
    ray.util.get_node_ip_address = lambda: "192.0.2.1"
    asyncio.run(ray.start().check_health())
    assert ray.private.add_port_to_grpc_server(None, "[::]:7") == "[::]:7"
