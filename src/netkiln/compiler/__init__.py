"""From a graph to an artifact, in five stages: lower, fuse, select, plan and emit. `build.py` calls them."""

from netkiln.compiler.build import Build

__all__ = ["Build"]
