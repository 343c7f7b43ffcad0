"""What a model may ask of the server, other than inference."""

from netkiln.serve.messages import Parameters
from netkiln.serve.python import caller, wire
from netkiln.serve.python.api.arguments import as_str
from netkiln.serve.python.api.errors import TritonModelException


def server() -> caller.Caller:
    if caller.current is None:
        raise TritonModelException("this needs the server, and the model is not running in one: a test must mock it")
    return caller.current


def ask(kind: str, *arguments: object) -> Parameters:
    _, _, error, answer, _ = server().wait(server().start(kind, arguments))
    if error:
        raise TritonModelException(error[0])
    return answer or {}


def load_model(model_name: str | bytes, config: str | bytes = "", files: dict[str, bytes] | None = None) -> None:
    """`files` has each file's contents under `file:VERSION/NAME`."""
    contents = {as_str(name).removeprefix("file:"): wire.as_bytes(data) for name, data in (files or {}).items()}
    ask(wire.LOAD, as_str(model_name), as_str(config) if config else None, contents or None)


def unload_model(model_name: str | bytes, unload_dependents: bool = False) -> None:
    ask(wire.UNLOAD, as_str(model_name), bool(unload_dependents))


def is_model_ready(model_name: str | bytes, model_version: str | bytes = "") -> bool:
    return bool(ask(wire.IS_READY, as_str(model_name), as_str(model_version))["value"])


def get_model_dir() -> str:
    """The folder that holds `model.py`."""
    return str(server().folder)
