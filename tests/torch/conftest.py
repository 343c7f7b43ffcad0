import pytest

import netkiln.torch


@pytest.fixture(scope="session")
def device():
    netkiln.torch.register()
    return "kiln"
