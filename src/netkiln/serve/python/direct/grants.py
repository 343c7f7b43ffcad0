"""The server's part in direct calls: who may be called, and the statistics of calls that it never sees."""

import pickle
import socket
from collections import Counter

from netkiln.serve.python import flags, wire
from netkiln.serve.python.link import Link
from netkiln.serve.served import ServedModel
from netkiln.serve.statistics import Statistics


class Reception:
    """One process, as a callee."""

    def __init__(self, work: Link, door: socket.socket, shared: flags.Flags) -> None:
        self._work, self._door, self._numbers = work, door, shared.numbers
        self._model: ServedModel | None = None
        self._collected: Counter[int] = Counter()
        self.is_open = True

    @property
    def is_busy(self) -> bool:
        return self._model is not None and self._numbers[flags.DIRECT_STARTED] > self._numbers[flags.DIRECT_FINISHED]

    def connect(self, model: ServedModel, callers_door: socket.socket) -> bool:
        signature = model.signature
        reshapes = any(port.reshape is not None for port in (*signature.inputs.values(), *signature.outputs.values()))
        is_simple = model.is_plain and not reshapes and signature.max_batch_size <= flags.MAX_DIRECT_BATCH_SIZE
        if not (self.is_open and is_simple):
            return False
        if not self._model:
            self._model = model
            model.statistics.collectors.append(self._collect)
            model.on_retire.append(self._retire)
        callees_end, callers_end = socket.socketpair()
        with callees_end, callers_end:
            socket.send_fds(self._door, [b"."], [callees_end.fileno()])
            self._work.send_now((wire.PEER, pickle.dumps(signature)))
            socket.send_fds(callers_door, [b"."], [callers_end.fileno()])
        return True

    def warn_of_output(self, name: str, contradiction: str) -> None:
        if self._model:
            self._model.warn_of_output(name, contradiction)

    def close(self) -> None:
        """The process has ended."""
        self.is_open = False
        self._door.close()
        if model := self._model:
            self._collect(model.statistics)
            if self.is_busy:
                model.statistics.add_failure("BACKEND", 0)
            model.statistics.collectors.remove(self._collect)
            model.on_retire.remove(self._retire)
            self._model = None

    def _retire(self) -> None:
        self._numbers[flags.IS_RETIRED] = True

    def _growth(self, place: int) -> int:
        growth = self._numbers[place] - self._collected[place]
        self._collected[place] += growth
        return growth

    def _collect(self, statistics: Statistics) -> None:
        assert self._model
        statistics.last_inference_ms = max(statistics.last_inference_ms, self._numbers[flags.LAST_DIRECT_MS])
        for batch_size in range(1, max(self._model.signature.max_batch_size, 1) + 1):
            for has_failed in (False, True):
                place = flags.tally_place(batch_size, has_failed)
                if not (count := self._growth(place)):
                    continue
                ns = self._growth(place + 1)
                statistics.add_execution(batch_size, ns, count)
                statistics.compute.add(ns, count)
                if has_failed:
                    statistics.add_failure("BACKEND", ns, count)
                else:
                    statistics.inference_count += batch_size * count
                    statistics.success.add(ns, count)
                    statistics.queue.add(0, count)
