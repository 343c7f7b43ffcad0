"""A language model under abuse: `python -m benchmarks.text_soak [MODEL] [--generations N]`. Linux only.

More clients call than the server takes, with too little KV cache for them all. Others hang up, and reload the model.
Each reply must be what the model gives alone, or a 429, and the server's memory must stay flat.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from statistics import median

import numpy as np
import uvloop

import netkiln.text
from benchmarks.servers import NETKILN, Client, Server, running
from benchmarks.soak import resident_mb
from benchmarks.text_serving import MODEL, message

CLIENTS, ACCEPTED, CACHE_PAGES = 20, 16, 24
REPLY_SECONDS = 120  # after which a reply counts as missing
RELOAD_SECONDS = 10
FLAT_SHARE = 0.05


def cases_of(model: netkiln.text.TextModel) -> list[tuple[dict, str]]:
    """Requests, some with a shared opening, and their right replies."""
    openings, cases = [message(30)["content"] for _ in range(3)], []
    for number in range(60):
        opening = [{"role": "system", "content": openings[number % 3] * 3}] if number % 2 else []
        options = {"messages": [*opening, message(3)], "max_tokens": 4 + number % 13}
        cases.append((options, model.generate(options["messages"], max_tokens=options["max_tokens"], temperature=0)))
    return cases


class Soak:
    def __init__(self, server: Server, repository: Path, cases: list[tuple[dict, str]], generations: int) -> None:
        self.server, self.repository, self.cases, self.generations = server, repository, cases, generations
        self.counts, self.faults, self.memory = Counter[str](), Counter[str](), list[float]()
        self._random = random.Random(0)

    @property
    def is_done(self) -> bool:
        return self.counts["right replies"] >= self.generations or bool(self.faults)

    async def run(self) -> None:
        await asyncio.gather(*(self._call_repeatedly() for _ in range(CLIENTS)), self._reload(), self._note_memory())

    async def _call_repeatedly(self) -> None:
        while not self.is_done:
            client = await Client.connect(self.server.http)
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    self.counts[await self._call(client)] += 1
            except (OSError, EOFError, ValueError) as error:
                self.faults[f"missing reply: {error!r}"] += 1
            client.close()

    async def _call(self, client: Client) -> str:
        (options, expected), streams = self._random.choice(self.cases), self._random.random() < 0.7
        body = json.dumps({**options, "model": "chat", "temperature": 0, "stream": streams}).encode()
        leaves, text, is_whole = self._random.random() < 0.1, "", not streams
        if leaves and not streams:
            client.send("/v1/chat/completions", body)
            await asyncio.sleep(self._random.random() / 10)
            return "hang-ups"
        async with aclosing(client.events("/v1/chat/completions", body)) as events:
            async for status, data in events:
                if status == 429:
                    await asyncio.sleep(0.2)
                    return "refusals with 429"
                if leaves:
                    return "hang-ups"
                if data == b"[DONE]":
                    is_whole = True
                elif choices := json.loads(data).get("choices"):
                    text += choices[0]["delta" if streams else "message"].get("content", "")
                else:
                    text += data.decode()
        if text == expected and is_whole:
            return "right replies"
        self.faults[f"{text!r} in place of {expected!r}"] += 1
        return "wrong replies"

    async def _reload(self) -> None:
        client = await Client.connect(self.server.http)
        while not self.is_done:
            (self.repository / "chat/changed").write_text(str(self.counts["reloads"]))  # or loading would do nothing
            status, body = await client.post("/v2/repository/models/chat/load")
            self.counts["reloads"] += 1
            if status != 200:
                self.faults[f"reloading: {body!r}"] += 1
            await asyncio.sleep(RELOAD_SECONDS)
        client.close()

    async def _note_memory(self) -> None:
        while not self.is_done:
            self.memory.append(resident_mb(self.server.pid))
            await asyncio.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--weights")
    parser.add_argument("--generations", type=int, default=5000)
    options = parser.parse_args()
    model = netkiln.text.load(options.model, weights=options.weights)
    limits = [
        f"--max-generations={ACCEPTED}",
        f"--kv-cache-bytes={CACHE_PAGES * model.model.artifact.manifest.page_bytes}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chat/1").mkdir(parents=True)
        model.save(Path(folder, "chat/1/model.kiln"))
        with running([*NETKILN, "--model-control-mode=explicit", "--load-model=*", *limits], Path(folder)) as server:
            soak, began = Soak(server, Path(folder), cases_of(model), options.generations), time.perf_counter()
            uvloop.run(soak.run())
    print(f"In {time.perf_counter() - began:.0f} s")
    for what, count in soak.counts.items():
        print(f"  {count:9,} {what}")
    quarters = [median(part) for part in np.array_split(soak.memory, min(4, len(soak.memory)))]
    print(f"  MB in the server, by quarter of the run: {', '.join(f'{mb:.1f}' for mb in quarters)}")
    if quarters[-1] > (1 + FLAT_SHARE) * quarters[min(1, len(quarters) - 1)]:  # the first quarter is warm-up
        soak.faults["the server's memory grew"] += 1
    for fault, count in soak.faults.items():
        print(f"FAULT, {count} times: {fault}")
    print("It failed." if soak.faults else "No reply was wrong or missing, and memory was flat.")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
