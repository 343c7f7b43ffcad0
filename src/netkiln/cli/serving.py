"""The command `serve`. It has many flags, since it takes Triton's."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from netkiln.base.errors import FileError, InputError, UnsupportedError
from netkiln.base.extras import missing_extra
from netkiln.base.limits import MAX_THREADS
from netkiln.cli.options import Operators, Weights

if TYPE_CHECKING:
    from logging import Logger

_EXTRA = ["grpc", "httptools", "orjson", "prometheus_client", "tritonclient", "uvicorn", "uvloop"]
_SWITCH_WORDS = dict.fromkeys(["true", "on", "1"], True) | dict.fromkeys(["false", "off", "0"], False)

# Triton's flags for GPUs, for its own threads and pools, and for extensions that this server lacks.
_IGNORED = re.compile(
    r"""--( id | strict-model-config | disable-auto-complete-config | log-(info|warning|error|format)
    | model-load-[a-z-]+ | model-namespacing | enable-peer-access | host-policy | rate-limit(-resource)?
    | allow-(gpu-metrics|cpu-metrics|sagemaker|vertex-ai|client-shm) | (sagemaker|vertex-ai|trace|cuda)-[a-z-]+
    | reuse-(http|grpc)-port | (http|grpc)-header-forward-pattern | (http|grpc-infer|buffer-manager)-thread-count
    | grpc-(keepalive|http2|max)-[a-z-]+ | grpc-infer-allocation-pool-size | metrics-(interval-ms|config)
    | (backend|repoagent|cache)-directory | (backend|cache)-config | (pinned-memory-pool|response-cache)-byte-size
    | min-supported-compute-capability )""",
    re.VERBOSE,
)
_TAKES_NO_VALUE = "--disable-auto-complete-config"
# To ignore these would open what was meant to be closed, or serve another configuration.
_REFUSED = {
    "--http-restricted-api": "--token-file guards every call",
    "--grpc-restricted-protocol": "--token-file guards every call",
    "--model-config-name": "copy that configuration to config.pbtxt",
}


def _switch(meaning: str, hidden: bool = False) -> Any:
    return typer.Option(metavar="true|false", help=meaning, hidden=hidden)


def _port(what: str) -> Any:
    return typer.Option(min=0, max=65535, metavar="PORT", help=f"The port for {what}, or 0 for any free one.")


def _file(meaning: str, hidden: bool = False) -> Any:
    return typer.Option(metavar="FILE", help=meaning, hidden=hidden)


def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]", help="One .onnx, .pt2 or .kiln file or one checkpoint, here or at hf://."),
    ] = None,
    repositories: Annotated[
        list[Path] | None,
        typer.Option("--model-repository", "--model-store", metavar="DIR", help="A model repository. May be repeated."),
    ] = None,
    model_control_mode: Annotated[
        str, typer.Option(metavar="none|explicit|poll", help="Whether clients, or changes on disk, load models.")
    ] = "none",
    load_model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="In explicit mode, a model to load at the start, or *.")
    ] = None,
    repository_poll_secs: Annotated[float, typer.Option(min=0.01, help="In poll mode, how often to look.")] = 15,
    http_port: Annotated[int, _port("HTTP")] = 8000,
    grpc_port: Annotated[int, _port("gRPC")] = 8001,
    metrics_port: Annotated[int, _port("metrics")] = 8002,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    http_address: Annotated[str | None, typer.Option(help="In place of --host, for HTTP and metrics.")] = None,
    grpc_address: Annotated[str | None, typer.Option(help="In place of --host, for gRPC.")] = None,
    metrics_address: Annotated[str | None, typer.Option(help="In place of --host, for metrics.")] = None,
    allow_http: Annotated[str, _switch("Listen for HTTP.")] = "true",
    allow_grpc: Annotated[str, _switch("Listen for gRPC.")] = "true",
    allow_metrics: Annotated[str, _switch("Serve metrics.")] = "true",
    tls_cert: Annotated[Path | None, _file("A PEM certificate, for TLS on every port.")] = None,
    tls_key: Annotated[Path | None, _file("The certificate's key.")] = None,
    tls_client_ca: Annotated[Path | None, _file("Require client certificates that this authority signed.")] = None,
    token_file: Annotated[Path | None, _file("Require the bearer token in this file, or NETKILN_SERVE_TOKEN.")] = None,
    max_request_bytes: Annotated[
        int,
        typer.Option(
            "--max-request-bytes", "--http-max-input-size", min=1, max=2**40, metavar="N", help="The largest request."
        ),
    ] = 64 * 2**20,
    threads: Annotated[
        int | None, typer.Option(min=1, max=MAX_THREADS, help="The most threads for one run of a compiled model.")
    ] = None,
    operators: Operators = None,
    weights: Weights = None,
    strict_readiness: Annotated[str, _switch("Be ready only while every model is.")] = "true",
    exit_on_error: Annotated[str, _switch("Exit if a model fails to load at the start.")] = "false",
    exit_timeout_secs: Annotated[
        float, typer.Option(min=0, max=86400, metavar="SECONDS", help="How long a stop waits for accepted requests.")
    ] = 30,
    log_verbose: Annotated[str, typer.Option(metavar="N", help="Above 0, log details too.")] = "0",
    log_file: Annotated[Path | None, _file("Log to this file, and not to standard error.")] = None,
    grpc_use_ssl: Annotated[str, _switch("TLS for gRPC alone.", hidden=True)] = "false",
    grpc_use_ssl_mutual: Annotated[str, _switch("With client certificates.", hidden=True)] = "false",
    grpc_server_cert: Annotated[Path | None, _file("As --tls-cert.", hidden=True)] = None,
    grpc_server_key: Annotated[Path | None, _file("As --tls-key.", hidden=True)] = None,
    grpc_root_cert: Annotated[Path | None, _file("As --tls-client-ca.", hidden=True)] = None,
    grpc_infer_response_compression_level: Annotated[str, typer.Option(hidden=True)] = "none",
) -> None:
    """Serve models to Triton's clients, over HTTP and gRPC."""
    files, ignored = _sort_arguments(arguments or [])
    if len(files) + bool(repositories) != 1:
        raise InputError("give either --model-repository DIR or one model file")
    if files and files[0].is_dir() and not (files[0] / "config.json").is_file():
        repositories, files = files, []
    if weights and not files:
        raise InputError("--weights is for one model. For a repository, compile each to a model.kiln.")
    control = model_control_mode.lower()
    if control not in ("none", "explicit", "poll"):
        raise InputError(f"--model-control-mode is none, explicit or poll, not '{model_control_mode}'")
    if load_model and control != "explicit":
        raise InputError("--load-model needs --model-control-mode=explicit")
    if not all(map(find_spec, _EXTRA)):
        raise missing_extra("serve", "serving")
    # Model processes are started by exec, and gRPC's handlers for fork would only delay them and fill the log.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from netkiln.api.hub import local_file
    from netkiln.cli.operators import load_operators
    from netkiln.serve.main import run
    from netkiln.serve.options import Options
    from netkiln.serve.settings import Endpoint, Settings, Tls
    from netkiln.serve.token_file import read_token

    tls = grpc_tls = None
    if tls_cert or tls_key or tls_client_ca:
        if not (tls_cert and tls_key):
            raise InputError("TLS needs both --tls-cert and --tls-key")
        tls = grpc_tls = Tls(tls_cert, tls_key, tls_client_ca)
    is_mutual = _is_on("grpc-use-ssl-mutual", grpc_use_ssl_mutual)
    if _is_on("grpc-use-ssl", grpc_use_ssl) or is_mutual:
        if not (grpc_server_cert and grpc_server_key and (grpc_root_cert or not is_mutual)):
            raise InputError("gRPC's TLS needs --grpc-server-cert, --grpc-server-key and, if mutual, --grpc-root-cert")
        grpc_tls = Tls(grpc_server_cert, grpc_server_key, grpc_root_cert if is_mutual else None)
    metrics = Endpoint(metrics_address or http_address or host, metrics_port, tls)
    settings = Settings(
        http=Endpoint(http_address or host, http_port, tls) if _is_on("allow-http", allow_http) else None,
        grpc=Endpoint(grpc_address or host, grpc_port, grpc_tls) if _is_on("allow-grpc", allow_grpc) else None,
        metrics=metrics if _is_on("allow-metrics", allow_metrics) else None,
        token=read_token(token_file),
        max_body_bytes=max_request_bytes,
        grpc_compression=grpc_infer_response_compression_level.lower() != "none",
        exit_on_error=_is_on("exit-on-error", exit_on_error),
    )
    if not (settings.http or settings.grpc):
        raise InputError("--allow-http and --allow-grpc are both false, so no client could call a model")
    load_operators(operators)
    file = Path(local_file(files[0])) if files else None
    options = Options(
        repositories=repositories or [],
        file=file,
        name=Path(os.path.abspath(files[0])).name.partition("@")[0] if file and file.is_dir() else None,
        weights=weights,
        control=control,
        load=load_model or [],
        poll_seconds=repository_poll_secs,
        threads=threads,
        strict_readiness=_is_on("strict-readiness", strict_readiness),
        exit_timeout_seconds=exit_timeout_secs,
    )
    log = _start_log(log_file, is_verbose=_SWITCH_WORDS.get(log_verbose.lower(), True))
    if ignored:
        log.warning("these flags of Triton's have no effect here: %s", ", ".join(dict.fromkeys(ignored)))
    run(options, settings)


def _sort_arguments(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """What the parser left over: model files, and the flags that are ignored."""
    files, ignored = [], []
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, _ = argument.partition("=")
        if not flag.startswith("-"):
            files.append(Path(argument))
        elif flag in _REFUSED:
            raise UnsupportedError(f"this server does not have {flag}; {_REFUSED[flag]}")
        elif _IGNORED.fullmatch(flag):
            ignored.append(flag)
            if not equals and flag != _TAKES_NO_VALUE:
                next(remaining, None)
        else:
            raise InputError(f"there is no option {flag}; see netkiln serve --help")
    return files, ignored


def _is_on(flag: str, word: str) -> bool:
    if word.lower() not in _SWITCH_WORDS:
        raise InputError(f"--{flag} is true or false, not '{word}'")
    return _SWITCH_WORDS[word.lower()]


def _start_log(path: Path | None, is_verbose: bool) -> "Logger":
    import logging  # here, since --help does without

    try:
        handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler(sys.stderr)
    except OSError as error:
        raise FileError(f"cannot write the log to {path}: {error.strerror}") from None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    log = logging.getLogger("netkiln.serve")
    log.setLevel(logging.DEBUG if is_verbose else logging.INFO)
    return log
