"""What a script sees when it uses a name that has no adapter."""

import difflib
from typing import TYPE_CHECKING

from netkiln.base.errors import UnsupportedError

_MOST_LISTED = 40


class MissingAttribute(UnsupportedError, AttributeError):
    pass


class MissingModule(UnsupportedError, ModuleNotFoundError):
    pass


def not_provided(owner: str, name: str, provided: list[str]) -> str:
    public, refusal = sorted(each for each in provided if not each.startswith("_")), f"{owner}.{name}"
    if len(public) > _MOST_LISTED:
        nearest = ", ".join(difflib.get_close_matches(name, public))
        return f"netkiln compat does not provide {refusal}." + (f" The nearest are {nearest}." if nearest else "")
    return f"netkiln compat does not provide {refusal}." + (f" {owner} has {', '.join(public)}." if public else "")


class Adapter:
    """Stands in for one of another tool's classes, with some of its methods."""

    if not TYPE_CHECKING:  # or else any misspelt attribute would pass

        def __getattr__(self, name: str) -> object:
            raise MissingAttribute(not_provided(type(self).__name__, name, dir(self)))
