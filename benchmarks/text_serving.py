"""A language model behind OpenAI's API: `python -m benchmarks.text_serving [MODEL] [--weights W]`.

It times one caller and many, the longest gap in their streams while a long prompt is read, and a second turn.
The callers are the `openai` client, on the same cores as the server.
"""

import argparse
import asyncio
import itertools
import random
import time
from pathlib import Path
from statistics import median

import openai
import uvloop

from benchmarks.servers import NETKILN, running

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CALLERS, REPLY_TOKENS, LONG_PROMPT, FIRST_TURN = 8, 200, 2000, 1000
_WORDS = ["clay", "fire", "stone", "water", "glass", "wheel", "hand", "heat", "red", "white", "old", "small"]
_random = random.Random(0)


def message(words: int) -> dict[str, str]:
    """About a token for each word, and unlike any earlier one, so that it is not cached."""
    return {"role": "user", "content": " ".join(_random.choices(_WORDS, k=words)) + "\nWrite a long story about these."}


async def stream(client: openai.AsyncOpenAI, messages: list, tokens: int, times: list[float]) -> str:
    """Notes when it began, and when each piece came."""
    [model], pieces = (await client.models.list()).data, []
    times.append(time.perf_counter())
    options = {"max_tokens": tokens, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    async for chunk in await client.chat.completions.create(model=model.id, messages=messages, **options):
        times.append(time.perf_counter())
        pieces.append(chunk.choices[0].delta.content or "")
    return "".join(pieces)


async def rate(client: openai.AsyncOpenAI, callers: int) -> float:
    """Of replies' tokens, with the time of their short prompts."""
    began = time.perf_counter()
    await asyncio.gather(*(stream(client, [message(4)], REPLY_TOKENS, []) for _ in range(callers)))
    return callers * REPLY_TOKENS / (time.perf_counter() - began)


async def longest_gap(client: openai.AsyncOpenAI) -> tuple[float, float]:
    """In any stream while a long prompt is read, and how long that takes."""
    times, long = [[] for _ in range(CALLERS)], []
    streams = [asyncio.create_task(stream(client, [message(4)], 1000, each)) for each in times]
    while min(map(len, times)) < 20:
        await asyncio.sleep(0.05)
    await stream(client, [message(LONG_PROMPT)], 1, long)
    await asyncio.sleep(0.2)
    for each in streams:
        each.cancel()
    await asyncio.wait(streams)
    return max(b - a for each in times for a, b in itertools.pairwise(each) if b > long[0]), long[1] - long[0]


async def two_turns(client: openai.AsyncOpenAI) -> tuple[float, float]:
    """The seconds to the first token of each."""
    opening, first, second = message(FIRST_TURN), [], []
    reply = await stream(client, [opening], 30, first)
    await stream(client, [opening, {"role": "assistant", "content": reply}, message(10)], 30, second)
    return first[1] - first[0], second[1] - second[0]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


async def measure(port: int, rounds: int) -> None:
    async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
        await rate(client, 2)
        one, many = zip(*[(await rate(client, 1), await rate(client, CALLERS)) for _ in range(rounds)], strict=True)
        print(f"tokens a second: {median(one):.0f} for one caller, {median(many):.0f} for {CALLERS}")
        print(f"  {spread([b / a for a, b in zip(one, many, strict=True)])} times")
        gaps, reading = zip(*[await longest_gap(client) for _ in range(rounds)], strict=True)
        print(f"beside a prompt of {LONG_PROMPT:,} tokens, which takes {median(reading):.1f} s")
        print(f"  the longest gap in a stream is {spread(gaps)} s")
        first, second = zip(*[await two_turns(client) for _ in range(rounds)], strict=True)
        print(
            f"the first token of a turn of {FIRST_TURN:,}: {median(first):.2f} s; of the next: {median(second):.3f} s"
        )
        print(f"  {spread([a / b for a, b in zip(first, second, strict=True)])} times as soon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    command = [word.removeprefix("--model-repository=").replace("{repository}", options.model) for word in NETKILN]
    with running([*command, f"--weights={options.weights}"], Path()) as server:
        uvloop.run(measure(server.http, options.rounds))


if __name__ == "__main__":
    main()
