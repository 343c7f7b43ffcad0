import pytest

import netkiln.text
from tests.checkpoints import save_random, save_tokenizer


@pytest.fixture(scope="session")
def chatter(tmp_path_factory):
    """A checkpoint's folder, and transformers' model and tokenizer."""
    folder = tmp_path_factory.mktemp("chatter")
    return folder, save_random(folder, "llama", num_hidden_layers=1), save_tokenizer(folder)


@pytest.fixture(scope="session")
def chatter_file(chatter, tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "chatter.kiln"
    netkiln.text.load(chatter[0]).save(path)
    return path
