import shutil

import openai
import pytest
import transformers

import netkiln.text
from tests.checkpoints import HERMES, save_random, save_tokenizer
from tests.serve.python_models import write
from tests.serve.transports.servers import port, serving

TOKEN = "open-sesame"
PIPELINE = """ensemble_scheduling {{ step {{ model_name: "{}"
    input_map {{ key: "text_input" value: "question" }} output_map {{ key: "{}" value: "answer" }} }} }}"""


@pytest.fixture(scope="session")
def peers(tmp_path_factory, private_cache):
    """A repository of text models, and transformers' model and tokenizer for each."""
    root, found = tmp_path_factory.mktemp("texts"), {}
    for name, family, kind, more in [
        ("chat", "llama", transformers.AutoModelForCausalLM, {}),
        ("embed", "bert", transformers.AutoModel, {}),
        ("rank", "bert", transformers.AutoModelForSequenceClassification, {"num_labels": 1}),
    ]:
        folder = root / name / "1"
        peer = save_random(folder, family, kind, num_hidden_layers=1, **more)
        found[name] = peer, save_tokenizer(folder, pairs=name != "chat", template=HERMES)
    (root / "streamer/1").mkdir(parents=True)
    netkiln.text.load(root / "chat/1").save(root / "streamer/1/model.kiln")
    (root / "streamer/config.pbtxt").write_text("model_transaction_policy { decoupled: true }")
    shutil.copytree(root / "streamer/1", root / "tokens/1")
    (root / "tokens/config.pbtxt").write_text('input { name: "input_ids" }')
    for name, step, output, datatype, dims in [
        ("ask", "chat", "text_output", "BYTES", [1]),
        ("ask_streamer", "streamer", "text_output", "BYTES", [1]),
        ("ask_embed", "embed", "embedding", "FP32", [-1, 64]),
    ]:
        (root / name).mkdir()
        ports = port("input", "question", "BYTES", [1]) + port("output", "answer", datatype, dims)
        (root / name / "config.pbtxt").write_text(ports + PIPELINE.format(step, output))
    write(root, "script")
    return root, found


@pytest.fixture(scope="session")
def texts(peers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text-server")
    (folder / "token").write_text(TOKEN)
    flags = ["--token-file", folder / "token", "--exit-on-error=true", "--max-generations=16"]
    with serving(folder / "log", "--model-repository", peers[0], *flags) as server:
        server.headers = {"authorization": f"Bearer {TOKEN}"}
        yield server


@pytest.fixture
def client(texts):
    with openai.OpenAI(base_url=f"http://{texts.addresses['HTTP']}/v1", api_key=TOKEN, max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="session")
def greedy(peers):
    """What transformers says to messages or a string: the text, the prompt's tokens and the reply's."""
    peer, tokenizer = peers[1]["chat"]

    def reply(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = peer.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()
        return tokenizer.decode(new, skip_special_tokens=True).rstrip("\ufffd"), ids[0].tolist(), new

    return reply
