"""Starts a command. Typer builds the options of every command that it is given, so it gets no more than it needs."""

import copy
from collections.abc import Sequence

import typer
from typer.models import CommandInfo


def dispatch(app: typer.Typer, arguments: Sequence[str]) -> None:
    commands = {each.callback.__name__: each for each in app.registered_commands if each.callback}
    part = copy.copy(app)
    if arguments and arguments[0] in commands:
        part.registered_commands = [commands[arguments[0]]]
        part(arguments[1:], prog_name=f"netkiln {arguments[0]}")
        return
    if list(arguments) in ([], ["--help"]):
        part.registered_commands = [
            CommandInfo(name, callback=lambda: None, short_help=each.callback.__doc__)
            for name, each in commands.items()
        ]
    part(arguments, prog_name="netkiln")
