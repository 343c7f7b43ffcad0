"""Chooses the next token from its logits."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import ModelError
from netkiln.text.errors import OptionError

_TINY = 1e-30
# The kind of each number, its range, and how to say that.
_RANGES: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (numbers.Integral, 0, math.inf, "a whole number from 0 up"),
    "temperature": (numbers.Real, 0, 1 / _TINY, "a number from 0 up"),
    "top_k": (numbers.Integral, 0, math.inf, "a whole number from 0 up"),
    "top_p": (numbers.Real, 0, 1, "a number from 0 to 1"),
    "min_p": (numbers.Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (numbers.Real, _TINY, 1 / _TINY, "a number above 0"),
    "frequency_penalty": (numbers.Real, -1 / _TINY, 1 / _TINY, "a finite number"),
    "presence_penalty": (numbers.Real, -1 / _TINY, 1 / _TINY, "a finite number"),
    "seed": (numbers.Integral, -math.inf, math.inf, "a whole number"),
}


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # as in transformers: it scales the logits of the prompt's and the reply's tokens
    frequency_penalty: float = 0.0  # these two as in OpenAI's API: they count only the reply's
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()

    @staticmethod
    def of(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> "Sampling":
        """An option that is None takes its default."""
        names = [each.name for each in fields(Sampling)]
        if unknown := [name for name in given if name not in names]:
            raise OptionError(unknown[0], f"there is no option '{unknown[0]}'. The options are {', '.join(names)}.")
        given = {name: value for name, value in given.items() if value is not None}
        options = {**{name: defaults[name] for name in names if name in defaults}, **given}
        if "temperature" not in given and not options.get("temperature") and given.keys() & {"top_k", "top_p", "min_p"}:
            options["temperature"] = 1.0  # or they would do nothing
        for name, (kind, low, high, wanted) in _RANGES.items():
            value: Any = options.get(name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if name in options and not (is_number and low <= value <= high):
                raise OptionError(name, f"{name} must be {wanted}, not {value!r}")
        stop = options.get("stop", ())
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, Sequence) or not all(isinstance(each, str) and each for each in stop):
            wanted = "a string or a list of strings, none of them empty"
            raise OptionError("stop", f"stop must be {wanted}, not {options['stop']!r}")
        return Sampling(**{**options, "stop": tuple(stop)})


class Sampler:
    """Serves one reply."""

    def __init__(self, options: Sampling, prompt: Sequence[int]) -> None:
        self._options, self._seen, self._counts = options, set(prompt), dict[int, int]()
        self._random = None
        if options.temperature:
            self._random = np.random.default_rng(None if options.seed is None else int(options.seed) % 2**128)

    def choose(self, logits: Array) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise ModelError(f"the model gave a logit of {logits[token]}, so its weights may be damaged")
        if self._random is not None:
            tokens, weights = self._candidates(logits, float(logits[token]))
            sums = weights.cumsum()
            token = int(tokens[min(sums.searchsorted(self._random.random() * sums[-1], "right"), len(sums) - 1)])
        self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        return token

    def _penalised(self, logits: Array) -> Array:
        options, penalty = self._options, self._options.repetition_penalty
        if penalty == 1 and not options.frequency_penalty and not options.presence_penalty:
            return logits
        logits, seen = logits.astype(np.float64), [token for token in self._seen if token < len(logits)]
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        counts = np.array(list(self._counts.values()))
        logits[list(self._counts)] -= counts * options.frequency_penalty + options.presence_penalty
        return logits

    def _candidates(self, logits: Array, largest: float) -> tuple[Array, Array]:
        """The tokens that top-k, top-p and min-p leave, in that order, and their weights. The likeliest weighs 1."""
        options, tokens = self._options, np.arange(len(logits))
        if 0 < options.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - largest) / options.temperature)
        if options.top_p < 1:
            # Tokens this light cannot be among those kept, and sorting them would take longer than the model.
            total = weights.sum()
            order = np.flatnonzero(weights >= min((1 - options.top_p) * total / len(weights), 1))
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[: weights[order].cumsum().searchsorted(options.top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        if options.min_p:
            tokens, weights = tokens[weights >= options.min_p], weights[weights >= options.min_p]
        return tokens, weights
