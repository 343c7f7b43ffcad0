"""Triton's command line, as its users type it: flags that mean nothing here, and abbreviations."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from netkiln.base.errors import InputError, UnsupportedError


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


# For GPUs, for Triton's own threads and pools, for its trace files and for cloud endpoints.
_IGNORED = _flags("""
    id strict-model-config disable-auto-complete-config model-load-thread-count model-load-retry-count
    model-load-gpu-limit model-namespacing enable-peer-access host-policy rate-limit rate-limit-resource
    allow-gpu-metrics allow-cpu-metrics allow-sagemaker allow-vertex-ai sagemaker-address sagemaker-port
    sagemaker-safe-port-range sagemaker-thread-count vertex-ai-address vertex-ai-port vertex-ai-thread-count
    vertex-ai-default-model trace-file trace-level trace-rate trace-count trace-log-frequency
    cuda-memory-pool-byte-size cuda-virtual-address-size reuse-http-port reuse-grpc-port http-thread-count
    grpc-infer-thread-count buffer-manager-thread-count grpc-keepalive-time grpc-keepalive-timeout
    grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data grpc-http2-max-ping-strikes
    grpc-http2-min-recv-ping-interval-without-data grpc-max-connection-age grpc-max-connection-age-grace
    grpc-max-response-pool-size grpc-infer-allocation-pool-size metrics-interval-ms metrics-config backend-directory
    repoagent-directory cache-directory backend-config pinned-memory-pool-byte-size min-supported-compute-capability
""")
_IGNORED_FAMILIES = tuple(
    _flags("model-load- sagemaker- vertex-ai- trace- cuda- grpc-keepalive- grpc-http2- grpc-max-")
)
_TAKES_NO_VALUE = "--disable-auto-complete-config"
# To ignore these would open what was meant to be closed, or serve another configuration.
_REFUSED = {
    "--http-restricted-api": "--token-file guards every call",
    "--grpc-restricted-protocol": "--token-file guards every call",
    "--model-config-name": "copy that configuration to config.pbtxt",
}
# What Triton takes as an abbreviation must not turn ambiguous for the sake of these.
_NOT_TRITONS = _flags("""
    host tls-cert tls-key tls-client-ca token-file max-request-bytes threads operators weights kv-cache-bytes
    max-generations
""")
SWITCH = "true|false"
SWITCH_WORDS = dict.fromkeys(["true", "on", "1"], True) | dict.fromkeys(["false", "off", "0"], False)


class TritonCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {flag: each for each in self.get_params(ctx) for flag in each.opts if flag.startswith("--")}
        switches = [flag for flag, each in options.items() if each.metavar == SWITCH]
        return super().parse_args(ctx, _spelled_out(args, [*options, *_IGNORED, *_REFUSED], switches))


def _spelled_out(arguments: Sequence[str], flags: Sequence[str], switches: Sequence[str]) -> list[str]:
    """A switch with no value is on."""
    spelled = []
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, equals, value = argument.partition("=")
        if flag.startswith("--") and flag != "--":
            flag = _meant(flag, flags)
            is_value = following.lower() in SWITCH_WORDS or not _is_flag_or_model(following)
            if flag in switches and not equals and not is_value:
                equals, value = "=", "true"
        spelled.append(flag + equals + value)
    return spelled


def _is_flag_or_model(word: str) -> bool:
    return word.startswith(("--", "hf://")) or Path(word).exists()


def _meant(given: str, flags: Iterable[str]) -> str:
    found = [flag for flag in flags if flag.startswith(given)]
    if given in found:
        return given
    found = [flag for flag in found if flag not in _NOT_TRITONS] or found
    if len(found) > 1:
        raise InputError(f"{given} may mean {' or '.join(sorted(found))}")
    return found[0] if found else given


def sort_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """What the parser left over: models, and the flags that are ignored."""
    models, ignored = [], []
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, _ = argument.partition("=")
        if not flag.startswith("-"):
            models.append(argument)
        elif flag in _REFUSED:
            raise UnsupportedError(f"this server does not have {flag}; {_REFUSED[flag]}")
        elif flag in _IGNORED or flag.startswith(_IGNORED_FAMILIES):
            ignored.append(flag)
            if not equals and flag != _TAKES_NO_VALUE:
                next(remaining, None)
        else:
            raise InputError(f"there is no option {flag}; see netkiln serve --help")
    return models, ignored
