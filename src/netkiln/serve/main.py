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
from contextlib import ExitStack, suppress

import uvloop

from netkiln.base.errors import FileError, InputError, ModelError
from netkiln.base.files import discard_drafts
from netkiln.serve.core import Core, Options
from netkiln.serve.grpc.listener import Listener as GrpcListener
from netkiln.serve.http.app import App
from netkiln.serve.http.listener import Listener as HttpListener
from netkiln.serve.http.routes import Routes
from netkiln.serve.metrics import Metrics
from netkiln.serve.settings import Endpoint, Settings, Tls

log = logging.getLogger("netkiln.serve")

_YOUNG_OBJECTS = 10_000  # above what the requests in progress hold, so that few live to be collected again


def run(options: Options, settings: Settings) -> None:
    gc.freeze()  # spares each full collection the imports. Models come later, so that unloading can free them
    gc.set_threshold(_YOUNG_OBJECTS)
    uvloop.run(_serve(options, settings))


async def _serve(options: Options, settings: Settings) -> None:
    core = Core(options)
    with ExitStack() as sockets:
        # The ports come first, so that a busy one does not cost the time of loading.
        listeners = _listeners(core, settings, options.exit_timeout_seconds, sockets)
        started: list[HttpListener | GrpcListener] = []
        working = asyncio.create_task(_work(core, settings, listeners, started))
        _cancel_on_signal(working)
        try:
            with suppress(asyncio.CancelledError):
                await working
            log.info("stopping, once the accepted requests are answered")
        finally:
            await core.stop()
            await asyncio.gather(*(listener.stop() for listener in started))
    if not started:  # a model may still be compiling, on a thread that cannot be cancelled
        discard_drafts()
        os._exit(0)


async def _work(
    core: Core,
    settings: Settings,
    listeners: dict[str, HttpListener | GrpcListener],
    started: list[HttpListener | GrpcListener],
) -> None:
    await core.start()
    if core.failures and settings.exit_on_error:
        raise ModelError(f"--exit-on-error is set, and these models did not load: {', '.join(core.failures)}")
    for listener in listeners.values():
        await listener.start()
        started.append(listener)
    log.info("listening for %s", ", ".join(listeners))
    await asyncio.Event().wait()


def _cancel_on_signal(task: asyncio.Task[None]) -> None:
    """A second signal ends the process at once."""
    endings = (signal.SIGINT, signal.SIGTERM)

    def stop() -> None:
        task.cancel()
        for ending in endings:
            signal.signal(ending, signal.SIG_DFL)

    for ending in endings:
        asyncio.get_running_loop().add_signal_handler(ending, stop)


def _listeners(
    core: Core, settings: Settings, grace_seconds: float, sockets: ExitStack
) -> dict[str, HttpListener | GrpcListener]:
    """By what each is and where, in words."""
    listeners: dict[str, HttpListener | GrpcListener] = {}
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
        place = f"{name} on {f'[{host}]' if ':' in host else host}:{port}"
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
