import shlex
import sys
from importlib import metadata

from netkiln.base import extras


def command():
    return str(extras.missing_extra("serve", "serving")).partition("Install it with: ")[2]


def test_the_command_is_for_this_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/bin/python")
    assert shlex.split(command()) == ["/my env/bin/python", "-m", "pip", "install", "netkiln[serve]"]


def test_an_environment_without_pip_gets_it_first(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert shlex.split(command())[:4] == [sys.executable, "-m", "ensurepip", "&&"]


def test_the_name_is_never_looked_up_on_an_index(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: iter(()))
    assert shlex.split(command(), comments=True)[-1] == ".[serve]"
