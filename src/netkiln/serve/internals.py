"""Checks that a dependency still has the undocumented names that the server overrides, sets or patches.

If one had gone, that would do nothing, and nobody would know. A name that is only read or called fails by itself.
"""

import pkgutil
from importlib import metadata

from netkiln.base.errors import UnsupportedError


def require(dependency: str, owner: str, *names: str) -> None:
    """`owner` is the dotted name of a module or a class. An attribute that a constructor sets counts."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError) as error:
        raise mismatch(dependency, f"has no {owner}") from error
    constructor = getattr(found.__init__, "__code__", None)
    for name in names:
        if not hasattr(found, name) and not (constructor and name in constructor.co_names):
            raise mismatch(dependency, f"has no {owner}.{name}")


def mismatch(dependency: str, difference: str) -> UnsupportedError:
    version = next((each.version for each in metadata.distributions(name=dependency)), "of unknown version")
    advice = f"Install another version of {dependency}, or a newer netkiln"
    return UnsupportedError(f"{dependency} {version} {difference}, which netkiln relies on. {advice}")
