"""The server's process: it takes its ports, loads the models, listens, and stops gracefully on a signal."""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from typing import NoReturn, TypeAlias

import uvloop

from netkiln.base.errors import FileError, InputError, ModelError
from netkiln.base.files import discard_drafts
from netkiln.serve.core import Core
from netkiln.serve.descriptors import connection_limits, raise_file_limit
from netkiln.serve.grpc.listener import Listener as GrpcListener
from netkiln.serve.http.app import App
from netkiln.serve.http.listener import Listener as HttpListener
from netkiln.serve.http.routes import Routes
from netkiln.serve.logs import LogSettings
from netkiln.serve.metrics import Metrics
from netkiln.serve.options import Options
from netkiln.serve.settings import Endpoint, Settings, Tls

log = logging.getLogger("netkiln.serve")

Listeners: TypeAlias = dict[tuple[str, str], HttpListener | GrpcListener]  # by name and address

_YOUNG_OBJECTS = 10_000  # above what the requests in progress hold, so that few live to be collected again
_FINALIZE_SECONDS = 5.0  # after --exit-timeout-secs, for models to finalize and the last replies to go out
_LEAVE_SECONDS = 1.0  # for Python to end, when all that is done


def run(options: Options, settings: Settings, log_settings: LogSettings) -> None:
    gc.freeze()  # spares each full collection the imports. Models come later, so that unloading can free them
    gc.set_threshold(_YOUNG_OBJECTS)
    raise_file_limit()
    uvloop.run(_serve(options, settings, log_settings))


async def _serve(options: Options, settings: Settings, log_settings: LogSettings) -> None:
    core = Core(options, log_settings)
    with ExitStack() as sockets:
        # The ports come first, so that a busy one does not cost the time of loading.
        listeners = _listeners(core, settings, options.exit_timeout_seconds, sockets)
        started: list[HttpListener | GrpcListener] = []
        working = asyncio.create_task(_work(core, settings, listeners, started))
        _cancel_on_signal(working, options.exit_timeout_seconds + _FINALIZE_SECONDS)
        try:
            with suppress(asyncio.CancelledError):
                await working
            log.info("stopping, once the accepted requests are answered")
        finally:
            await core.stop()
            await asyncio.gather(*(listener.stop() for listener in started))
    if not started:  # a model may still be compiling, on a thread that cannot be cancelled
        _exit_now()
    _exit_after(_LEAVE_SECONDS)


async def _work(
    core: Core,
    settings: Settings,
    listeners: Listeners,
    started: list[HttpListener | GrpcListener],
) -> None:
    await core.start()
    if core.failures and settings.exit_on_error:
        raise ModelError(f"--exit-on-error is set, and these models did not load: {', '.join(core.failures)}")
    limits = connection_limits([name for name, _ in listeners])
    for (name, _), listener in listeners.items():
        await listener.start(limits[name])
        started.append(listener)
    log.info("listening for %s", ", ".join(f"{name} on {address}" for name, address in listeners))
    await asyncio.Event().wait()


def _cancel_on_signal(task: asyncio.Task[None], exit_seconds: float) -> None:
    """A second signal ends the process at once."""
    endings = (signal.SIGINT, signal.SIGTERM)

    def stop() -> None:
        task.cancel()
        _exit_after(exit_seconds)
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)

    for ending in endings:
        asyncio.get_running_loop().add_signal_handler(ending, stop)


def _exit_after(seconds: float) -> None:
    """Python would wait for threads that nothing can stop: a compile, or the run of a `.kiln` from release 1."""
    timer = threading.Timer(seconds, _exit_now)
    timer.daemon = True
    timer.start()


def _exit_now() -> NoReturn:
    """The models' processes end when the server has."""
    discard_drafts()
    os._exit(0)


def _listeners(core: Core, settings: Settings, grace_seconds: float, sockets: ExitStack) -> Listeners:
    listeners: Listeners = {}
    taken = set()
    for name, endpoint in {"HTTP": settings.http, "gRPC": settings.grpc, "metrics": settings.metrics}.items():
        if endpoint is None:
            continue
        if endpoint.tls:
            _check_tls(endpoint.tls)
        bound = sockets.enter_context(_bind(name, endpoint))
        host, port = bound.getsockname()[:2]
        if port in taken:
            raise InputError(f"port {port} is given twice; choose another with --{name.lower()}-port")
        taken.add(port)
        if settings.token is None and name != "metrics" and not ipaddress.ip_address(host).is_loopback:
            log.warning("anyone who can reach %s may use %s; --token-file requires a token", host, name)
        place = name, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if name == "gRPC":
            listeners[place] = GrpcListener(core, settings, bound, endpoint.tls, grace_seconds)
        else:
            route = Routes(core).find if name == "HTTP" else Metrics(core).route
            listeners[place] = HttpListener(App(route, settings), bound, endpoint.tls, grace_seconds)
    return listeners


def _bind(name: str, endpoint: Endpoint) -> socket.socket:
    """It does not listen yet: as with Triton, a port that answers means that loading is over."""
    try:
        with ExitStack() as on_failure:
            choices = socket.getaddrinfo(endpoint.address.strip("[]"), endpoint.port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            on_failure.pop_all()
            return bound
    except (OSError, UnicodeError) as error:
        flag = "port" if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES) else "address"
        problem = f"cannot listen for {name} on {endpoint.address}:{endpoint.port}: {getattr(error, 'strerror', error)}"
        raise InputError(f"{problem}. Choose another with --{name.lower()}-{flag}") from None


def _check_tls(tls: Tls) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        wanted = "a PEM certificate and its unencrypted key"
        raise FileError(f"{tls.certificate} and {tls.key} must be {wanted}: {error.strerror}") from None
    try:
        if tls.client_authority:
            context.load_verify_locations(tls.client_authority)
    except OSError as error:
        raise FileError(f"{tls.client_authority} must hold PEM certificates: {error.strerror}") from None
