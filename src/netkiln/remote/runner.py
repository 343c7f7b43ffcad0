"""The client's side of a conversation with `c/runner.c`, which holds one model."""

import hashlib
import math
import os
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from netkiln.base import system
from netkiln.base.dtypes import INT64, Array, DType
from netkiln.base.errors import InputError
from netkiln.formats.kiln import Artifact, TensorInfo
from netkiln.remote.channel import Channel
from netkiln.remote.protocol import BoardError, Frame, Kind, ProtocolError, pack
from netkiln.runtime.inputs import failed_check

Arrays = Sequence[Array | None]  # one for each of the model's inputs


@dataclass(eq=False)
class BoardMemory:
    address: int


class Runner:
    """Threads take turns. After any failure but the model's own checks, the runner is closed."""

    def __init__(self, channel: Channel, artifact: Artifact, url: str) -> None:
        self._channel, self._artifact, self._manifest, self._url = channel, artifact, artifact.manifest, url
        self._turn, self._owner = threading.RLock(), os.getpid()
        self._ending: str | None = None
        self._kept: dict[int, Array] = {}  # the bound inputs that the board holds
        self._dropped: list[int] = []  # a finalizer cannot wait for a turn, so the next conversation frees these
        self.threads, self._word_bits = 0, 64

    def set_up(self, threads: int | None, timeout: float) -> int:
        """Gives the bytes of weights that had to be sent."""
        manifest, weights, channel = self._manifest, self._artifact.weights.data, self._channel
        counts = manifest.buffers, len(manifest.kernels), len(manifest.inputs), len(manifest.outputs)
        tensors = [pack(each.dtype.itemsize, len(each.shape)) for each in (*manifest.inputs, *manifest.outputs)]
        with self._conversation():
            description = pack(len(weights), zlib.crc32(weights)) + hashlib.sha256(weights).digest()
            channel.send(Kind.SETUP, pack(threads or 0, math.ceil(1e3 * timeout), *counts))
            channel.send_data(memoryview(b"".join(tensors)))
            self.threads, self._word_bits = channel.receive(Kind.DONE).numbers(2)
            if self._word_bits not in (32, 64):
                raise ProtocolError(f"its words have {self._word_bits} bits")
            return channel.offer(Kind.WEIGHTS, description, weights)

    def run(self, arrays: Arrays, bound: Arrays, seed: int) -> dict[str, Array]:
        with self._conversation():
            self._send_inputs(arrays, bound)
            self._channel.send(Kind.RUN, pack(seed))
            outputs = enumerate(self._manifest.outputs, len(arrays))
            return {each.name: self._read_output(self._answer(Kind.TENSOR, arrays), n, each) for n, each in outputs}

    def time(self, arrays: Arrays, bound: Arrays, calls: int, *, of_kernels: bool = False) -> Array:
        """A row for each call: its nanoseconds, then perhaps each kernel's nanoseconds and operations."""
        with self._conversation():
            self._send_inputs(arrays, bound)
            self._channel.send(Kind.TIME, pack(calls, of_kernels))
            self._answer(Kind.DONE, arrays)
            return self._receive_array((calls, 1 + 2 * len(self._manifest.kernels) * of_kernels), INT64)

    def allocate(self, nbytes: int) -> BoardMemory:
        with self._conversation():
            self._channel.send(Kind.ALLOCATE, pack(nbytes))
            (address,) = self._channel.receive(Kind.DONE).numbers(1)
        if not address:
            raise InputError(f"{nbytes:,} more bytes of a session's KV cache do not fit in the board's memory")
        memory = BoardMemory(address)
        weakref.finalize(memory, self._dropped.append, address)
        return memory

    def copy_memory(self, destination: int, source: int, nbytes: int) -> None:
        with self._conversation():
            self._channel.send(Kind.COPY, pack(destination, source, nbytes))
            self._channel.receive(Kind.DONE)

    def close(self, reason: str = "it was closed") -> None:
        if os.getpid() != self._owner:  # a forked child that exits must not end its parent's model
            return
        if not self._turn.acquire(blocking=False):
            self._channel.stream.interrupt()
            self._turn.acquire()
        try:
            if self._ending is None:
                self._ending = reason
                self._channel.stream.close()
        finally:
            self._turn.release()

    @contextmanager
    def _conversation(self) -> Iterator[None]:
        if os.getpid() != self._owner:
            raise BoardError(f"a forked child cannot share its parent's connection to {self._url}. Connect again.")
        with self._turn:
            if self._ending is not None:
                raise BoardError(f"the model is no longer on {self._url}, so load it again: {self._ending}")
            try:
                while self._dropped:
                    self._channel.send(Kind.FREE, pack(self._dropped.pop()))
                yield
            except InputError:
                raise
            except BoardError as error:
                self.close(str(error))
                raise BoardError(f"{self._url}: {error}") from None
            except BaseException:
                self.close("a call was interrupted")  # in the middle of a frame, perhaps
                raise

    def _send_inputs(self, arrays: Arrays, bound: Arrays) -> None:
        for position, (declared, array) in enumerate(zip(self._manifest.inputs, arrays, strict=True)):
            if array is not None and self._kept.get(position) is array:
                continue
            if array is not None and max((array.nbytes, *array.shape)) >= 2 ** (self._word_bits - 1):
                raise InputError(f"input '{declared.name}' is too large for a {self._word_bits}-bit board")
            self._kept.pop(position, None)
            self._channel.send(Kind.TENSOR, pack(position, 0) if array is None else pack(position, 1, *array.shape))
            if array is not None:
                self._channel.send_data(_bytes_of(_little_endian(array)))
                if array is bound[position]:
                    self._kept[position] = array

    def _answer(self, kind: Kind, arrays: Arrays) -> Frame:
        frame = self._channel.receive(kind, Kind.FAILED)
        if frame.kind == kind:
            return frame
        check, *details = frame.numbers(3)
        if not 1 <= check <= len(self._manifest.checks):
            raise ProtocolError(f"the model has no check {check}")
        raise failed_check(self._manifest, check, details, [None if each is None else each.shape for each in arrays])

    def _read_output(self, frame: Frame, position: int, declared: TensorInfo) -> Array:
        answered, _, *shape = frame.numbers(2 + len(declared.shape))
        sizes = zip(shape, declared.shape, strict=True)
        if answered != position or not all(n >= 0 if isinstance(want, str) else n == want for n, want in sizes):
            raise ProtocolError(f"output '{declared.name}' cannot have the shape {tuple(shape)}")
        if math.prod(filter(None, shape)) * declared.dtype.itemsize > (system.memory_bytes() if all(shape) else 2**62):
            raise BoardError(f"output '{declared.name}' would have the shape {tuple(shape)}, which is too large")
        return self._receive_array(shape, declared.dtype)

    def _receive_array(self, shape: Sequence[int], dtype: DType) -> Array:
        bits = np.ndarray(shape, _wire_dtype(dtype), self._channel.receive_data(math.prod(shape) * dtype.itemsize))
        return bits.astype(bits.dtype.newbyteorder("="), copy=False).view(dtype)


def _wire_dtype(dtype: DType) -> DType:
    return np.dtype(f"<u{dtype.itemsize}")


def _little_endian(array: Array) -> Array:
    return array.view(f"u{array.itemsize}").astype(_wire_dtype(array.dtype), copy=False)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
