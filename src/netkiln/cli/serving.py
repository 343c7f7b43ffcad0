"""The command `serve`. It has many flags, since it takes Triton's."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from netkiln.base.errors import InputError
from netkiln.base.extras import missing_extra
from netkiln.base.limits import MAX_THREADS
from netkiln.cli.options import Operators, Weights
from netkiln.cli.triton_flags import SWITCH, SWITCH_WORDS, sort_arguments

_EXTRA = ["grpc", "httptools", "orjson", "prometheus_client", "tritonclient", "uvicorn", "uvloop"]


def _switch(meaning: str, hidden: bool = False) -> Any:
    return typer.Option(metavar=SWITCH, help=meaning, hidden=hidden)


def _port(what: str) -> Any:
    return typer.Option(min=0, max=65535, metavar="PORT", help=f"The port for {what}, or 0 for any free one.")


def _pattern(transport: str) -> Any:
    return typer.Option(metavar="REGEX", help=f"The headers of {transport} requests that become parameters.")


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
    kv_cache_bytes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most memory for each language model's KV caches.")
    ] = None,
    max_generations: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most requests that a language model holds. More get 429.")
    ] = 256,
    allow_client_shm: Annotated[str, _switch("Let clients pass tensors in system shared memory.")] = "false",
    cache_config: Annotated[
        list[str] | None, typer.Option(metavar="local,size=N", help="The response cache's size, in bytes.")
    ] = None,
    response_cache_byte_size: Annotated[int, typer.Option(min=0, hidden=True)] = 0,
    http_header_forward_pattern: Annotated[str | None, _pattern("HTTP")] = None,
    grpc_header_forward_pattern: Annotated[str | None, _pattern("gRPC")] = None,
    trace_config: Annotated[
        list[str] | None, typer.Option(metavar="SETTING=VALUE", help="For mode=opentelemetry. May be repeated.")
    ] = None,
    strict_readiness: Annotated[str, _switch("Be ready only while every model is.")] = "true",
    exit_on_error: Annotated[str, _switch("Exit if a model fails to load at the start.")] = "false",
    exit_timeout_secs: Annotated[
        float, typer.Option(min=0, max=86400, metavar="SECONDS", help="How long a stop waits for accepted requests.")
    ] = 30,
    log_verbose: Annotated[str, typer.Option(metavar="N", help="Above 0, log details too.")] = "0",
    log_file: Annotated[Path | None, _file("Log to this file, and not to standard error.")] = None,
    log_info: Annotated[str, _switch("Log what is going well.", hidden=True)] = "true",
    log_warning: Annotated[str, _switch("Log warnings.", hidden=True)] = "true",
    log_error: Annotated[str, _switch("Log errors.", hidden=True)] = "true",
    log_format: Annotated[str, typer.Option(metavar="default|ISO8601", hidden=True)] = "default",
    grpc_use_ssl: Annotated[str, _switch("TLS for gRPC alone.", hidden=True)] = "false",
    grpc_use_ssl_mutual: Annotated[str, _switch("With client certificates.", hidden=True)] = "false",
    grpc_server_cert: Annotated[Path | None, _file("As --tls-cert.", hidden=True)] = None,
    grpc_server_key: Annotated[Path | None, _file("As --tls-key.", hidden=True)] = None,
    grpc_root_cert: Annotated[Path | None, _file("As --tls-client-ca.", hidden=True)] = None,
    grpc_infer_response_compression_level: Annotated[str, typer.Option(hidden=True)] = "none",
) -> None:
    """Serve models to the clients of Triton and of OpenAI."""
    models, ignored = sort_arguments(arguments or [])
    files = [Path(each) for each in models]
    if len(files) + bool(repositories) != 1:
        raise InputError("give either --model-repository DIR or one model file")
    if files and files[0].is_dir() and not (files[0] / "config.json").is_file():
        repositories, files = files, []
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
    import logging

    from netkiln.api.hub import local_file
    from netkiln.cli.operators import load_operators
    from netkiln.serve.logs import LogSettings
    from netkiln.serve.main import run
    from netkiln.serve.options import Options
    from netkiln.serve.repository import check_local
    from netkiln.serve.settings import Endpoint, Settings, Tls
    from netkiln.serve.token_file import read_token

    for path in (*files, *(repositories or ())):
        check_local(path)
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
    name = _name_of(files[0], file) if file else None
    options = Options(
        repositories=repositories or [],
        file=file,
        name=name,
        aliases=_aliases(models[0], name) if name else {},
        weights=weights,
        control=control,
        load=load_model or [],
        poll_seconds=repository_poll_secs,
        threads=threads,
        strict_readiness=_is_on("strict-readiness", strict_readiness),
        exit_timeout_seconds=exit_timeout_secs,
        kv_cache_bytes=kv_cache_bytes,
        max_generations=max_generations,
        response_cache_bytes=_cache_bytes(cache_config or [], response_cache_byte_size),
        allows_shared_memory=_is_on("allow-client-shm", allow_client_shm),
        http_forwarded=_header_pattern("http", http_header_forward_pattern),
        grpc_forwarded=_header_pattern("grpc", grpc_header_forward_pattern),
        trace_config=trace_config or [],
    )
    ignored += [
        f"--cache-config {each.partition(',')[0]}" for each in cache_config or () if not each.startswith("local,")
    ]
    if trace_config and "mode=opentelemetry" not in trace_config:
        ignored.append("--trace-config (it needs mode=opentelemetry)")
    log_settings = LogSettings()
    switches = {"info": log_info, "warning": log_warning, "error": log_error}
    log_settings.update({f"log_{level}": _is_on(f"log-{level}", word) for level, word in switches.items()})
    verbosity = int(log_verbose[:9]) if log_verbose.isdecimal() else int(SWITCH_WORDS.get(log_verbose.lower(), True))
    log_settings.update({"log_verbose_level": verbosity, "log_format": log_format})
    log_settings.start(log_file)
    if ignored:
        problem = "these flags of Triton's have no effect here: %s"
        logging.getLogger("netkiln.serve").warning(problem, ", ".join(dict.fromkeys(ignored)))
    run(options, settings, log_settings)


def _is_on(flag: str, word: str) -> bool:
    if word.lower() not in SWITCH_WORDS:
        raise InputError(f"--{flag} is true or false, not '{word}'")
    return SWITCH_WORDS[word.lower()]


def _name_of(given: Path, local: Path) -> str:
    return Path(os.path.abspath(given)).name.partition("@")[0] if local.is_dir() else local.stem


def _aliases(model: str, name: str) -> dict[str, str]:
    """OpenAI's clients are often given a model as the Hub names it."""
    return dict.fromkeys([model, model.removeprefix("hf://"), model.removeprefix("hf://").partition("@")[0]], name)


def _header_pattern(flag: str, pattern: str | None) -> re.Pattern[str] | None:
    """As in Triton, it ignores case unless it starts with (?-i)."""
    if not pattern:
        return None
    try:
        return re.compile(pattern.removeprefix("(?-i)"), re.NOFLAG if pattern.startswith("(?-i)") else re.IGNORECASE)
    except re.error as error:
        raise InputError(f"--{flag}-header-forward-pattern is not a regular expression: {error}") from None


def _cache_bytes(configs: list[str], default: int) -> int:
    for config in configs:
        if found := re.fullmatch(r"local,size=(\d{1,18})", config):
            default = int(found[1])
        elif config.startswith("local,"):
            raise InputError(f"--cache-config takes local,size=BYTES, not '{config}'")
    return default
