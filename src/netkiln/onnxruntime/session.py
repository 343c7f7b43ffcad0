"""`InferenceSession`."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.api.compiling import compile_onnx
from netkiln.base.errors import Error, UnsupportedError
from netkiln.base.limits import MAX_THREADS
from netkiln.formats.kiln import TensorInfo
from netkiln.frontends.onnx.interface import declared_inputs
from netkiln.frontends.onnx.structure import initializer_names
from netkiln.onnxruntime.descriptions import ModelMetadata, NodeArg, describe, metadata_of
from netkiln.onnxruntime.errors import InvalidArgument, translated
from netkiln.onnxruntime.loading import source_for
from netkiln.onnxruntime.options import RunOptions, SessionOptions
from netkiln.onnxruntime.values import IOBinding, OrtValue

PROVIDER = "CPUExecutionProvider"

Names = Sequence[str] | None
Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None

_seeds: Iterator[int] | None = None


def set_seed(seed: int) -> None:
    """The runs that follow draw the same numbers each time, though not those of ONNX Runtime."""
    global _seeds
    _seeds = itertools.count(seed % 2**32 << 31)


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **tuning: object,
    ) -> None:
        self._options = sess_options or SessionOptions()
        self._model_path = None if isinstance(path_or_bytes, bytes) else path_or_bytes  # which some packages read
        self.set_providers(providers, provider_options)
        threads = self._options.intra_op_num_threads
        source = source_for(path_or_bytes, self._options)
        try:
            self._model = compile_onnx(source, min(threads, MAX_THREADS) if threads > 0 else None)
        except Error as error:
            raise translated(error) from None
        found: dict[str, TensorInfo] = {}
        with suppress(UnsupportedError):  # if only a run can tell
            found = {each.name: each for each in self._model.outputs}
        proto, stored = source.proto, set(initializer_names(source.proto.graph))
        self._metadata = metadata_of(proto)
        self._inputs = [describe(info) for info in declared_inputs(proto) if info.name not in stored]
        self._initializers = [describe(info) for info in declared_inputs(proto) if info.name in stored]
        self._outputs = [describe(info, found.get(info.name)) for info in proto.graph.output]
        self._output_names = [each.name for each in self._outputs]
        self._required = {each.name for each in self._inputs if not each.type.startswith("optional")}
        self._scalars = [each.name for each in self._model.inputs if not each.shape]

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        feed = self._feed(output_names, input_feed)
        try:
            if run_options is None and _seeds is None:  # the usual call, whose microseconds count
                results = self._model.run(feed)
            else:
                cancellation = run_options and run_options._cancellation
                results = self._model._run(feed, cancellation=cancellation, seed=next(_seeds) if _seeds else None)
        except Error as error:
            raise translated(error) from None
        return list(map(results.__getitem__, output_names or self._output_names))

    def _feed(self, output_names: Names, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not given.keys() >= self._required:
            missing = [each.name for each in self._inputs if each.name in self._required - given.keys()]
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        for name in output_names or ():
            if name not in self._output_names:
                raise InvalidArgument(f"the model has no output '{name}'; it has {', '.join(self._output_names)}")
        if not self._scalars and OrtValue not in map(type, given.values()):
            return given
        feed = {name: each._value if type(each) is OrtValue else each for name, each in given.items()}
        for name in self._scalars:  # ONNX Runtime does not check their rank
            if isinstance(feed.get(name), np.ndarray) and feed[name].size == 1:
                feed[name] = feed[name].reshape(())
        return feed

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback(results, user_data, error)` comes on another thread. The error is empty if the run went well."""
        feed = dict(self._feed(output_names, input_feed))

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work, name="netkiln-run").start()

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Every failure is a RuntimeError here, as in ONNX Runtime."""
        if not iobinding._places:
            raise RuntimeError("no output is bound")
        try:
            results = self.run(list(iobinding._places), iobinding._inputs, run_options)
        except (Error, ValueError) as error:
            raise RuntimeError(str(error)) from None
        iobinding._deliver(results)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        for name in (each if isinstance(each, str) else each[0] for each in providers or ()):
            if name != PROVIDER:
                warnings.warn(f"the provider '{name}' is not available, so netkiln runs on the CPU", stacklevel=2)

    def end_profiling(self) -> str:
        """No file is written. `netkiln bench --profile` times the kernels."""
        return ""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback
