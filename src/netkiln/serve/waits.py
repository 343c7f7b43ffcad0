"""Which instances are waiting for which models, so that a call that could never be answered is refused.

An instance that can make calls has a label, `MODEL/NUMBER`. A request's `callers` are the labels of those that wait for
it, with the names of any ensembles between them.
"""

from collections import Counter

from netkiln.serve.messages import ServeError, Status
from netkiln.serve.served import ServedModel


class Waits:
    def __init__(self) -> None:
        self._callees: dict[str, Counter[ServedModel]] = {}  # by the caller's label

    def add(self, callers: tuple[str, ...], model: ServedModel) -> None:
        """Raises `ServeError` if every instance of the model is itself waiting, however indirectly, for this call."""
        for caller in callers:
            self._callees.setdefault(caller, Counter())[model] += 1
        if self._can_answer(model, frozenset()):
            return
        self.remove(callers, model)
        chain = " -> ".join((*(caller.partition("/")[0] for caller in callers), model.name))
        is_certain = all(label in callers for label in _labels(model))  # and not the doing of other requests
        raise ServeError(
            f"models call each other in a cycle: {chain}, and no instance of '{model.name}' can become free",
            Status.INVALID_ARG if is_certain else Status.UNAVAILABLE,
        )

    def remove(self, callers: tuple[str, ...], model: ServedModel) -> None:
        for caller in callers:
            self._callees[caller] -= Counter([model])
            if not self._callees[caller]:
                del self._callees[caller]

    def _can_answer(self, model: ServedModel, waiting: frozenset[ServedModel]) -> bool:
        if model in waiting:
            return False
        will_be_free = (
            all(self._can_answer(callee, waiting | {model}) for callee in self._callees.get(label, ()))
            for label in _labels(model)
        )
        # A sequence is tied to one instance, which may be any.
        is_tied = model.config.HasField("sequence_batching")
        return all(will_be_free) if is_tied or not model.active else any(will_be_free)


def _labels(model: ServedModel) -> list[str]:
    return [getattr(instance, "label", "") for instance in model.active]
