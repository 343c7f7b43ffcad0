"""Every layer of `torch.nn`, with its masks and main options, and inputs for it at any batch size and length."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn, rand, randint, randn
from torch.nn.utils import parametrizations, prune


class Case(NamedTuple):
    make: Callable
    inputs: Callable  # from the batch size and the length, to the arguments. A dict at their end has the keywords
    is_random: bool  # in training


CASES = {}
CHANNELS = 4


def add(name, inputs, *args, is_random=False, **kwargs):
    """What follows a slash in `name` tells a layer's cases apart."""
    CASES[name] = Case(partial(getattr(nn, name.partition("/")[0]), *args, **kwargs), inputs, is_random)


def rows(b, n):
    return (randn(b, n, CHANNELS) * 2,)


def pictures(rank):
    return lambda b, n: (randn(b, CHANNELS, *range(n, n + rank)),)


def pair(b, n):
    return randn(b, n), randn(b, n)


def signs(*shape):
    return randint(2, shape) * 2.0 - 1


ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU
    ReLU ReLU6 SELU SiLU Sigmoid Softmax2d Softplus Softshrink Softsign Tanh Tanhshrink Flatten"""
for name in ACTIVATIONS.split():
    add(name, rows)
for name in "Softmax", "Softmin", "LogSoftmax":
    add(name, rows, 1)
add("GELU/tanh", rows, "tanh")
add("PReLU/channels", pictures(2), CHANNELS)
add("Threshold", rows, 0.2, -1)
add("RReLU", rows, is_random=True)
add("RReLU/one slope", rows, 0.25, 0.25)
add("Unflatten", rows, 2, (2, 2))
add("Linear", rows, CHANNELS, 3)
add("LazyLinear", rows, 3, bias=False)
add("Bilinear", lambda b, n: rows(b, n) * 2, CHANNELS, CHANNELS, 3)
for name, rank in ("Dropout", 1), ("AlphaDropout", 1), ("FeatureAlphaDropout", 2):
    add(name, pictures(rank), is_random=True)


class Unpooling(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.pool = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True)
        self.unpool = getattr(nn, f"MaxUnpool{rank}d")(2)

    def forward(self, x):
        return self.unpool(*self.pool(x), output_size=x.shape[2:])


for rank in 1, 2, 3:
    d, x = f"{rank}d", pictures(rank)
    add(f"Conv{d}", x, CHANNELS, 6, 3, stride=2, padding=1, groups=2)
    add(f"ConvTranspose{d}", x, CHANNELS, 2, 3, stride=2, padding=1, output_padding=1)
    add(f"LazyConv{d}", x, 2, 2, padding="same")
    add(f"LazyConvTranspose{d}", x, 2, 2, dilation=2, groups=2, bias=False)
    add(f"BatchNorm{d}", x, CHANNELS)
    add(f"LazyBatchNorm{d}", x, affine=False, track_running_stats=rank == 1)
    add(f"InstanceNorm{d}", x, CHANNELS)
    add(f"LazyInstanceNorm{d}", x)
    add(f"MaxPool{d}", x, 3, 2, 1, ceil_mode=rank == 2, return_indices=rank > 1)
    add(f"AvgPool{d}", x, 3, 2, 1, ceil_mode=rank == 2, count_include_pad=rank == 1)
    add(f"LPPool{d}", x, 2, 2)
    add(f"AdaptiveMaxPool{d}", x, 4, return_indices=rank == 2)
    add(f"AdaptiveAvgPool{d}", x, 4)
    add(f"Dropout{d}", x, is_random=True)
    add(f"ConstantPad{d}", x, (1, -1) * rank, 0.5)
    for kind in "Zero", "Reflection", "Replication", "Circular":
        add(f"{kind}Pad{d}", x, (1, 2) * rank)
    for mode in "nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1]:
        add(f"Upsample/{d} {mode}", x, scale_factor=2 if mode == "nearest" else 1.5, mode=mode)
    CASES[f"MaxUnpool{d}"] = Case(partial(Unpooling, rank), x, False)


def fractional(rank):
    """With the samples that it would draw for each call."""

    class Fractional(getattr(nn, f"FractionalMaxPool{rank}d")):
        def forward(self, x, samples):
            return getattr(nn.functional, f"fractional_max_pool{rank}d")(x, 2, 3, None, True, samples.detach())

    def inputs(b, n):
        return *pictures(rank)(b, n), rand(b, CHANNELS, rank)

    return Case(partial(Fractional, 2, 3), inputs, False)


CASES |= {f"FractionalMaxPool{rank}d": fractional(rank) for rank in (2, 3)}
for mode in "reflect", "replicate", "circular":
    add(f"Conv2d/{mode}", pictures(2), CHANNELS, 2, 3, padding=1, padding_mode=mode)
add("Conv2d/unbatched", lambda b, n: (randn(CHANNELS, n, n),), CHANNELS, CHANNELS, 3, groups=CHANNELS)
add("AdaptiveAvgPool2d/global", pictures(2), 1)
add("Upsample/bicubic", pictures(2), (5, 11), mode="bicubic")
add("Upsample/area", pictures(2), scale_factor=0.5, mode="area")
add("UpsamplingNearest2d", pictures(2), scale_factor=3)
add("UpsamplingBilinear2d", pictures(2), scale_factor=2)
add("PixelShuffle", pictures(2), 2)
add("PixelUnshuffle", lambda b, n: (randn(b, 3, 2 * n, 4),), 2)
add("ChannelShuffle", pictures(2), 2)
add("Unfold", pictures(2), 2, padding=1, stride=2)
add("Fold", lambda b, n: (randn(b, 8, 12),), (4, 5), 2)
add("BatchNorm1d/cumulative", pictures(0), CHANNELS, momentum=None)
add("SyncBatchNorm", pictures(2), CHANNELS)
add("GroupNorm", pictures(2), 2, CHANNELS)
add("LayerNorm", rows, CHANNELS)
add("LayerNorm/plain", rows, CHANNELS, elementwise_affine=False)
add("RMSNorm", rows, CHANNELS)
add("LocalResponseNorm", pictures(2), 2, 0.5)
add("CrossMapLRN2d", pictures(2), 3, 0.5)
add("CosineSimilarity", pair)
add("PairwiseDistance", pair)


def words(b, n):
    return (randint(7, (b, n)),)


def bags(b, n):
    return randint(7, (b * n,)), torch.arange(b) * (n - 1)


add("Embedding", words, 7, 3, padding_idx=1, scale_grad_by_freq=True)
add("Embedding/max_norm", words, 7, 3, max_norm=1.0)
for mode in "sum", "mean", "max":
    add(f"EmbeddingBag/{mode}", bags, 7, 3, mode=mode, padding_idx=1)
add("EmbeddingBag/weighted", lambda b, n: (*words(b, n), None, randn(b, n)), 7, 3, mode="sum")
add("EmbeddingBag/last offset", words, 7, 3, include_last_offset=True)


def sequence(b, n):
    return rows(b, n // 3)


for name in "RNN", "GRU", "LSTM":
    add(name, sequence, CHANNELS, 3, batch_first=True, bidirectional=name == "GRU")
    add(f"{name}Cell", pictures(0), CHANNELS, 3)
add("RNN/dropout", sequence, CHANNELS, 3, 2, "relu", dropout=0.5, is_random=True)
add("LSTM/projected", lambda b, n: (randn(2, b, 4), (randn(1, b, 2), randn(1, b, 3))), CHANNELS, 3, proj_size=2)


def padding(b, n):
    return torch.arange(n) >= n - torch.arange(b)[:, None]


def causal(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


MASKS = {
    "plain": lambda b, n: {},
    "padding": lambda b, n: {"key_padding_mask": padding(b, n)},
    "causal": lambda b, n: {"attn_mask": causal(n), "is_causal": True, "need_weights": False},
    "both": lambda b, n: {"attn_mask": causal(n), "key_padding_mask": padding(b, n), "average_attn_weights": False},
    "float": lambda b, n: {"attn_mask": randn(b * 2, n, n), "key_padding_mask": randn(b, n), "need_weights": False},
}
for name, masks in MASKS.items():
    add(f"MultiheadAttention/{name}", lambda b, n, m=masks: (*rows(b, n) * 3, m(b, n)), CHANNELS, 2, batch_first=True)
add(
    "MultiheadAttention/cross",
    lambda b, n: (randn(5, b, 4), randn(n, b, 3), randn(n, b, 2), {"key_padding_mask": padding(b, n)}),
    *(CHANNELS, 2),
    kdim=3,
    vdim=2,
    add_bias_kv=True,
    add_zero_attn=True,
)
add("MultiheadAttention/dropout", lambda b, n: rows(b, n) * 3, CHANNELS, 2, 0.5, is_random=True)

BLOCK = {"d_model": CHANNELS, "nhead": 2, "dim_feedforward": 6, "dropout": 0.0, "batch_first": True}
ENCODING = {
    "plain": rows,
    "padding": lambda b, n: (*rows(b, n), None, padding(b, n)),
    "both": lambda b, n: (*rows(b, n), causal(n), padding(b, n)),
}


class Encoder(nn.TransformerEncoder):
    """What it gives at padded positions depends on which path PyTorch takes."""

    def forward(self, x, mask=None, padded=None):
        result = super().forward(x, mask, padded, is_causal=mask is not None)
        return result if padded is None else result * ~padded[..., None]


for name, inputs in ENCODING.items():
    add(f"TransformerEncoderLayer/{name}", inputs, **BLOCK, norm_first=name == "both")
    CASES[f"TransformerEncoder/{name}"] = Case(lambda: Encoder(nn.TransformerEncoderLayer(**BLOCK), 1), inputs, False)


def decoding(b, n):
    return *rows(b, n), *rows(b, 5), causal(n), randn(n, 5), padding(b, n), padding(b, 5), False


add("TransformerDecoderLayer", decoding, **BLOCK, activation="gelu")
CASES["TransformerDecoder"] = Case(
    lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(**BLOCK), 1), decoding, False
)
add(
    "Transformer",
    lambda b, n: (
        *rows(b, n),
        *rows(b, n),
        {"tgt_mask": causal(n), "tgt_is_causal": True, "memory_key_padding_mask": padding(b, n)},
    ),
    **BLOCK,
    num_encoder_layers=1,
    num_decoder_layers=1,
)


def classes(b, n):
    return randn(b, 5, n), randint(5, (b, n))


def transcripts(b, n):
    return randn(n, b, 4).log_softmax(2), randint(1, 4, (b, 3)), n - torch.arange(b) % 2, 3 - torch.arange(b)


for name in "L1Loss", "MSELoss", "SmoothL1Loss", "HuberLoss", "PoissonNLLLoss":
    add(name, pair)
for name in "BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss":
    add(name, lambda b, n: (rand(b, n), rand(b, n)))
add("KLDivLoss", lambda b, n: (randn(b, n), rand(b, n)), reduction="batchmean")
add("BCEWithLogitsLoss/weighted", lambda b, n: (randn(n, 3), rand(n, 3)), pos_weight=torch.tensor([1.0, 2, 3]))
for name in "SoftMarginLoss", "HingeEmbeddingLoss":
    add(name, lambda b, n: (randn(b, n), signs(b, n)))
add("MarginRankingLoss", lambda b, n: (*pair(b, n), signs(b, n)))
add("CosineEmbeddingLoss", lambda b, n: (*pair(b, n), signs(b)))
add("GaussianNLLLoss", lambda b, n: (*pair(b, n), rand(b, n) + 0.1))
for name in "TripletMarginLoss", "TripletMarginWithDistanceLoss":
    add(name, lambda b, n: (*pair(b, n), randn(b, n)), swap=True)
for name in "NLLLoss", "NLLLoss2d", "CrossEntropyLoss":
    add(name, classes, torch.arange(1.0, 6), ignore_index=1)
add("CrossEntropyLoss/smoothed", classes, label_smoothing=0.1, reduction="none")
add("CrossEntropyLoss/probabilities", lambda b, n: (randn(b, n), rand(b, n).softmax(1)))
add("LinearCrossEntropyLoss", lambda b, n: (randn(n, CHANNELS), randint(5, (n,))), CHANNELS, 5)
add("MultiMarginLoss", lambda b, n: (randn(b, n), randint(n, (b,))))
add("MultiMarginLoss/weighted", lambda b, n: (randn(n, 5), randint(5, (n,))), 2, 0.7, torch.arange(1.0, 6))
add("MultiLabelMarginLoss", lambda b, n: (randn(b, n), randint(-1, n, (b, n))))
add("CTCLoss", transcripts, zero_infinity=True)
add("CTCLoss/numbers", lambda b, n: (randn(n, 2, 4).log_softmax(2), randint(1, 4, (5,)), (6, 5), (2, 3)))
add("AdaptiveLogSoftmaxWithLoss", lambda b, n: (randn(n, 8), torch.arange(n) % 6), 8, 6, [2, 4], 2.0)

CHANGES = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm of the last axis": partial(parametrizations.weight_norm, dim=2),
    "weight_norm of all": partial(parametrizations.weight_norm, dim=None),
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "hooked weight_norm": nn.utils.weight_norm,
    "hooked spectral_norm": nn.utils.spectral_norm,
    "pruned": partial(prune.l1_unstructured, name="weight", amount=0.5),
}
for name, change in CHANGES.items():
    CASES[f"Conv1d/{name}"] = Case(lambda change=change: change(nn.Conv1d(CHANNELS, 3, 2)), pictures(1), False)
CASES["Linear/orthogonal"] = Case(lambda: parametrizations.orthogonal(nn.Linear(CHANNELS, CHANNELS)), rows, False)
CASES["Sequential"] = Case(lambda: nn.Sequential(nn.Linear(CHANNELS, 3), nn.ELU(inplace=True)), rows, False)
