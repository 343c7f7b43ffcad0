"""How many tokens a second a decoder reads and writes, for the command `bench`."""

import time

import numpy as np

from netkiln.api.model import ArtifactModel
from netkiln.formats.kiln import TOKENS, Manifest

_PROMPT, _PAST, _STEPS = 512, 16, 32
_ORDINARY_TOKENS = 16  # that any vocabulary has


def is_decoder(manifest: Manifest) -> bool:
    """Whether it has state, and needs only any number of tokens."""
    needed = [each for each in manifest.user_inputs if not each.optional]
    takes_tokens = [(each.name, len(each.shape)) for each in needed] == [(TOKENS, 2)]
    return manifest.has_state and takes_tokens and isinstance(needed[0].shape[1], str)


def token_rates(model: ArtifactModel, seconds: float) -> dict[str, float]:
    """The medians, after a round that warms up."""
    manifest = model.artifact.manifest
    most = manifest.context or _PROMPT
    prompt, past = min(_PROMPT, most), min(_PAST, most // 2)
    tokens = (np.arange(prompt) % _ORDINARY_TOKENS).astype(manifest.by_name[TOKENS].dtype)[None]

    def rate(before: int, calls: list[int]) -> float:
        session = model.session()
        if before:
            session.run({TOKENS: tokens[:, :before]})
        start = time.perf_counter()
        for count in calls:
            session.run({TOKENS: tokens[:, :count]})
        return sum(calls) / (time.perf_counter() - start)

    rounds, deadline = list[tuple[float, float]](), time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < deadline:
        rounds.append((rate(0, [prompt]), rate(past, [1] * min(_STEPS, most - past))))
    reading, stepping = np.median(rounds[1:], 0).tolist()
    return {"prompt_tokens": prompt, "prompt_per_second": reading, "step_after": past, "steps_per_second": stepping}
