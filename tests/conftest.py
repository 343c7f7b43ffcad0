import logging
import random
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws depends neither on luck nor on the tests before it."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def default_log_level():
    """`netkiln serve` sets it, also when a test runs the command in this process."""
    logging.getLogger("netkiln.serve").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("NETKILN_CACHE_MB", raising=False)
        yield
