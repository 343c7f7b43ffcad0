"""The back end for `model.py`. Each instance is a process, which imports this package too, so it stays light.

In the server: `instance` (lining up and restarting), `process`, `link` and `switchboard` (a model's calls to others).
In the model's process: `worker`, `execution`, `channel`, `caller` and `api`. In both: `wire`, `flags` and `direct`.
"""

import importlib
import importlib.util
import sys
from types import ModuleType

API_NAME = "triton_python_backend_utils"


def install() -> ModuleType:
    """Makes `triton_python_backend_utils` importable in this process, unless it already is, and returns it."""
    if API_NAME not in sys.modules and importlib.util.find_spec(API_NAME) is None:
        sys.modules[API_NAME] = importlib.import_module("netkiln.serve.python.api")
    return importlib.import_module(API_NAME)
