"""Small random checkpoints, as transformers saves them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 260
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 400,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEMPLATE = (
    "{% for each in messages %}<|start|>{{ each.role }}\n{{ each.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
HERMES = "{% for tool in tools or [] %}{{ tool.function.name }},{% endfor %}" + TEMPLATE.replace(
    "<|end|>",
    "{% for call in each.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|end|>",
)


def byte_tokenizer():
    """A token for each byte, so that most characters take several."""
    names = ["<|pad|>", "<|start|>", "<|end|>", "<|unknown|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:4])
    return tokenizer


def save_tokenizer(folder, *, pairs=False, template=TEMPLATE):
    backend, options = byte_tokenizer(), {"chat_template": template}
    if pairs:
        marks = [("<|start|>", 1), ("<|end|>", 2)]
        forms = "<|start|> $A <|end|>", "<|start|> $A <|end|> $B:1 <|end|>:1"
        backend.post_processor = processors.TemplateProcessing(*forms, marks)
        options = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"], "model_max_length": 40}
    marks = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_random(folder, model_type, kind=transformers.AutoModelForCausalLM, dtype=torch.float32, **changes):
    """Gives the model in float32. Its weights are large enough for every layer to show in the logits."""
    torch.manual_seed(0)
    settings = {name: value for name, value in {**SIZES, **changes}.items() if value is not None}
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1
    model.to(dtype).save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def worst_error(session, model, counts=(1, 5, 1, 1, 70, 1, 2, 130, 1, 1)):
    """Over prompts and steps in a mix, relative to the largest logit."""
    tokens = np.random.default_rng(0).integers(3, VOCABULARY, sum(counts)).tolist()
    expected, ends = logits_of(model, tokens), np.cumsum(counts)
    results = [
        session.run({"input_ids": [tokens[end - n : end]]})["logits"] for n, end in zip(counts, ends, strict=True)
    ]
    assert {each.shape for each in results} == {(1, 1, expected.shape[1])}
    return np.abs(np.concatenate(results)[:, 0] - expected[ends - 1]).max() / np.abs(expected).max()
