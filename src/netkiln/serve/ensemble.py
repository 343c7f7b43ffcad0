"""The back end for ensembles: each step runs as soon as its inputs have come."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from netkiln.base.dtypes import Array
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import ConfigError
from netkiln.serve.host import Router
from netkiln.serve.messages import Parameters, Request, Response, ServeError, Status
from netkiln.serve.signature import Port, Signature, fits


@dataclass(frozen=True, eq=False)
class _Step:
    model: str
    version: str
    inputs: dict[str, str]  # the model's names, and the ensemble's for them
    outputs: dict[str, str]


class _Tensor(NamedTuple):
    array: Array | None  # None if it was left out
    batch_size: int = 0  # 0 if it comes from a model that does not batch
    is_padded: bool = False  # whether completing a configuration gave it its last axis

    def shaped_for(self, shape: tuple[int, ...], is_batched: bool) -> Array:
        """Adds or drops a batch axis of 1 between a model that batches and one that does not, as Triton does."""
        array = self.array
        assert array is not None
        if is_batched and not self.batch_size and fits(array.shape, shape[1:]):
            return array[None]
        if fits(array.shape, shape):
            return array
        if self.is_padded and fits(array.shape[:-1], shape):
            return array[..., 0]
        return array[0, ...] if not is_batched and self.batch_size == 1 and array.shape[:1] == (1,) else array


async def load(setup: Setup, router: Router) -> list[Instance]:
    steps = [
        _Step(
            each.model_name,
            "" if each.model_version <= 0 else str(each.model_version),
            dict(each.input_map),
            dict(each.output_map),
        )
        for each in setup.config.ensemble_scheduling.step
    ]
    signature = setup.complete()
    _check_flow(router, signature, steps)
    policy = setup.config.model_transaction_policy
    models = [router.catalog.find(step.model, step.version) for step in steps]
    for model in router.catalog.with_steps(models):
        if any(step.model_name == setup.name for step in model.config.ensemble_scheduling.step):
            raise ConfigError(f"ensembles contain each other: '{model.name}' has '{setup.name}' as a step", "step")
    policy.decoupled = any(model.is_decoupled for model in models)
    return [Ensemble(router, signature, steps, policy.decoupled)]


def _check_flow(router: Router, signature: Signature, steps: list[_Step]) -> None:
    known, waiting = dict(signature.inputs), list(steps)

    def check_type(tensor: str, port: Port) -> None:
        if known[tensor].dtype != port.dtype:
            raise ConfigError(
                f"'{tensor}' is {known[tensor].dtype} in one place, {port.dtype} in another", f'"{tensor}"'
            )

    while waiting:
        step = next((each for each in waiting if known.keys() >= set(each.inputs.values())), None)
        if step is None:
            tensor = min(set(waiting[0].inputs.values()) - known.keys())
            raise ConfigError(f"no input or earlier step gives the tensor '{tensor}'", f'"{tensor}"')
        waiting.remove(step)
        try:
            model = router.catalog.find(step.model, step.version).signature
        except ServeError as error:
            raise ConfigError(f"a step cannot run: {error}", f'"{step.model}"') from None
        inputs = (model.native or model).inputs
        for role, names, ports in (("input", step.inputs, inputs), ("output", step.outputs, model.outputs)):
            if unknown := names.keys() - ports.keys():
                raise ConfigError(f"model '{step.model}' has no {role} '{min(unknown)}'", f'"{min(unknown)}"')
        if missing := [name for name, port in model.inputs.items() if name not in step.inputs and not port.optional]:
            raise ConfigError(f"the step for '{step.model}' does not map its input '{missing[0]}'", f'"{step.model}"')
        for name, tensor in step.inputs.items():
            check_type(tensor, inputs[name])
        for name, tensor in step.outputs.items():
            if tensor in known:
                raise ConfigError(f"the tensor '{tensor}' has two sources", f'"{tensor}"')
            known[tensor] = model.outputs[name]
    for name, port in signature.outputs.items():
        if name not in known:
            raise ConfigError(f"no step gives the output '{name}'", f'"{name}"')
        check_type(name, port)


def _feeding(steps: list[_Step], tensors: set[str]) -> set[_Step]:
    """The steps that the tensors come from, however indirectly."""
    found: set[_Step] = set()
    while new := {step for step in steps if not tensors.isdisjoint(step.outputs.values())} - found:
        found |= new
        tensors = {tensor for step in new for tensor in step.inputs.values()}
    return found


class Ensemble:
    depth = 2**20  # the steps' own queues bound the work

    def __init__(self, router: Router, signature: Signature, steps: list[_Step], is_decoupled: bool) -> None:
        self.router, self.signature, self.steps, self.is_decoupled = router, signature, steps, is_decoupled
        # A step that feeds no output at all is there for what else it does.
        self._always = set(steps) - _feeding(steps, set(signature.outputs))

    def steps_for(self, outputs: tuple[str, ...]) -> list[_Step]:
        tensors = set(outputs)
        if len(tensors) == len(self.signature.outputs):
            return self.steps
        tensors.update(tensor for step in self._always for tensor in step.inputs.values())
        needed = self._always | _feeding(self.steps, tensors)
        return [step for step in self.steps if step in needed]

    @property
    def is_ready(self) -> bool:
        return all(self.router.catalog.is_model_ready(step.model, step.version) for step in self.steps)

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        (request,) = batch
        _Flow(self, request, done).start()

    async def stop(self) -> None:
        pass


class _Flow:
    """One request's way through the steps. A decoupled step gives its tensors many times, and each time they go on."""

    def __init__(self, ensemble: Ensemble, request: Request, done: Callable[[int], None]) -> None:
        self.ensemble, self.request, self.done = ensemble, request, done
        self.began = time.monotonic_ns()
        self.arrived: dict[_Step | None, dict[str, deque[_Tensor]]] = {
            step: {tensor: deque() for tensor in step.inputs.values()} for step in ensemble.steps_for(request.outputs)
        }
        self.arrived[None] = {name: deque() for name in request.outputs}  # the ensemble's own response
        self.running: set[Request] = set()
        self.result: Response | None = None
        self.advancing = 0

    def start(self) -> None:
        self.request.on_cancel = lambda: self.fail(ServeError("the request was cancelled", Status.CANCELLED))
        request, signature = self.request, self.ensemble.signature
        batch_size = request.batch_size if signature.max_batch_size else 0
        self.advance({name: _Tensor(request.inputs.get(name), batch_size) for name in signature.inputs}, is_first=True)

    def advance(self, tensors: dict[str, _Tensor], is_first: bool = False) -> None:
        self.advancing += 1
        for step, queues in self.arrived.items():
            for tensor in queues.keys() & tensors.keys():
                queues[tensor].append(tensors[tensor])
            if not self.has_failed and all(queues.values()) and (queues or is_first):
                ready = {tensor: queue.popleft() for tensor, queue in queues.items()}
                self.give(ready) if step is None else self.run(step, ready)
        self.advancing -= 1
        if not self.running and not self.advancing:
            self.finish()

    @property
    def has_failed(self) -> bool:
        return self.result is not None and self.result.error is not None

    def run(self, step: _Step, tensors: dict[str, _Tensor]) -> None:
        outer, router = self.request, self.ensemble.router
        inner = replace(outer, model=step.model, version=step.version, inputs={}, outputs=tuple(step.outputs))
        inner.callers, inner.on_cancel, inner.batch_size, inner.started_ns = (*outer.callers, outer.model), None, 1, 0
        try:
            model = router.route(inner)
            signature = model.signature
            for name, tensor in step.inputs.items():
                if (array := tensors[tensor].array) is not None:
                    if port := signature.inputs.get(name):
                        array = tensors[tensor].shaped_for(port.shape, signature.max_batch_size > 0)
                    inner.inputs[name] = array
            self.running.add(inner)
            router.submit(inner, partial(self.receive, step, inner, signature), model.is_decoupled)
        except ServeError as error:
            self.running.discard(inner)
            self.fail_step(error)

    def receive(self, step: _Step, inner: Request, signature: Signature, response: Response) -> None:
        self.advancing += 1
        if response.final:
            self.running.remove(inner)
        if response.error:
            self.fail_step(response.error)
        self.advancing -= 1
        tensors, signature = {}, signature.of(inner)
        for name, tensor in () if response.error or response.is_empty else step.outputs.items():
            own = (signature.native or signature).outputs[name]
            tensors[tensor] = _Tensor(
                response.outputs.get(name),
                batch_size=inner.batch_size if signature.max_batch_size else 0,
                is_padded=len(own.shape) < len(signature.outputs[name].shape),
            )
        self.advance(tensors)

    def give(self, tensors: dict[str, _Tensor]) -> None:
        outputs, signature = {}, self.ensemble.signature
        for name, tensor in tensors.items():
            if tensor.array is not None:
                port = signature.outputs[name]
                shape = port.shape if port.reshape is None else port.reshape
                outputs[name] = tensor.shaped_for(shape, signature.max_batch_size > 0)
        names = ("sequence_id", "sequence_start", "sequence_end")
        parameters: Parameters = {name: getattr(self.request, name) for name in names}
        if self.ensemble.is_decoupled:
            self.request.respond(Response(outputs, parameters=parameters, final=False))
        else:
            self.result = Response(outputs, parameters=parameters)

    def fail_step(self, error: ServeError) -> None:
        self.fail(ServeError(f"in ensemble '{self.request.model}', {error}", error.status))

    def fail(self, error: ServeError) -> None:
        if not self.has_failed:
            self.result = Response(error=error)
            for inner in list(self.running):
                inner.cancel()

    def finish(self) -> None:
        self.request.on_cancel = None
        if self.result is None and not self.ensemble.is_decoupled:
            problem = f"a step of ensemble '{self.request.model}' gave no response"
            self.result = Response(error=ServeError(problem, Status.INTERNAL))
        self.done(time.monotonic_ns() - self.began)
        self.request.respond(self.result or Response(is_empty=True))
