"""Seeded inputs for the real models. The same arguments always give the same arrays."""

import numpy as np

Inputs = dict[str, np.ndarray]

GPT2_CACHE = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]


def pictures(batch: int, height: int = 224, width: int = 224) -> Inputs:
    return {"pixel_values": _normal(batch, 3, height, width)}


def sound(batch: int, samples: int) -> Inputs:
    return {"input_values": _normal(batch, samples)}


def sentences(batch: int, length: int) -> Inputs:
    return {"input_ids": _tokens(batch, length, below=30_000), "attention_mask": _padding_mask(batch, length)}


def minilm(batch: int, length: int) -> Inputs:
    return sentences(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def gpt2(batch: int, length: int, past: int) -> Inputs:
    """`length` new tokens that follow `past` cached ones."""
    cache = _normal(len(GPT2_CACHE), batch, 12, past, 64)
    return {
        "input_ids": _tokens(batch, length, below=50_000),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length, dtype=np.int64), (batch, 1)),
        **{f"past.{name}": entry for name, entry in zip(GPT2_CACHE, cache, strict=True)},
    }


def gpt2_prompt() -> Inputs:
    """A start for greedy decoding. After random tokens, the model would only repeat a line break."""
    ids = [818, 262, 3329, 11, 262, 46412, 4721, 465, 6128, 290]  # In the morning, the baker opened his shop and
    return gpt2(1, len(ids), 0) | {"input_ids": np.array([ids], np.int64)}


def gpt2_next(inputs: Inputs, outputs: Inputs) -> Inputs:
    """The inputs for the next step of greedy decoding; `input_ids` holds the token that `outputs` chose."""
    return {
        "input_ids": outputs["logits"][:, -1:].argmax(-1).astype(np.int64),
        "attention_mask": np.pad(inputs["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
        "position_ids": inputs["position_ids"][:, -1:] + 1,
        **{f"past.{name}": outputs[f"present.{name}"] for name in GPT2_CACHE},
    }


def t5_encoder(batch: int, length: int) -> Inputs:
    return {"input_ids": _tokens(batch, length, below=32_000), "attention_mask": _padding_mask(batch, length)}


def t5_decoder(batch: int, length: int, source_length: int) -> Inputs:
    return {
        "input_ids": _tokens(batch, length, below=32_000),
        "encoder_hidden_states": 0.2 * _normal(batch, source_length, 512),  # the scale of the encoder's output
        "encoder_attention_mask": _padding_mask(batch, source_length),
    }


def whisper_encoder(batch: int) -> Inputs:
    # On fainter noise the encoder magnifies rounding so much that PyTorch and ONNX Runtime disagree.
    return {"input_features": _normal(batch, 80, 3000)}


def whisper_decoder(batch: int, length: int, source_length: int) -> Inputs:
    return {
        "input_ids": _tokens(batch, length, below=50_000),
        "encoder_hidden_states": _normal(batch, source_length, 384),
    }


# The voice's ids for the phonemes of real sentences. On random phonemes its decoder magnifies rounding so much that
# float32 engines differ from each other, and from exact sums, by up to 2e-3.
SENTENCES = {
    "Hello, world.": "20 59 24 120 27 100 3 35 120 62 122 24 17 10",
    "This is a test of speech synthesis.": (
        "41 74 31 3 74 38 3 50 3 32 120 61 31 32 3 102 34 3 31 "
        "28 120 21 122 32 96 3 31 120 74 26 126 59 31 121 74 31 10"
    ),
}


def piper(sentence: str) -> Inputs:
    start, pad, end = 1, 0, 2
    phonemes = [each for phoneme in (start, *map(int, SENTENCES[sentence].split())) for each in (phoneme, pad)] + [end]
    return {
        "input": np.array([phonemes], np.int64),
        "input_lengths": np.array([len(phonemes)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # noise, speech length, duration noise
    }


def _generator(*sizes: int) -> np.random.Generator:
    return np.random.default_rng(sizes)


def _normal(*shape: int) -> np.ndarray:
    return _generator(*shape).standard_normal(shape, np.float32)


def _tokens(batch: int, length: int, *, below: int) -> np.ndarray:
    return _generator(batch, length).integers(1000, below, (batch, length), dtype=np.int64)


def _padding_mask(batch: int, length: int) -> np.ndarray:
    """The first row is full, and the later ones end in more and more padding."""
    lengths = length - np.arange(batch) * length // (2 * batch)
    return (np.arange(length) < lengths[:, None]).astype(np.int64)
