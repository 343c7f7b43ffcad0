"""Runs an operator of PyTorch's on netkiln's kernels: the functional, in-place and `out=` overloads alike."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from netkiln.base.lazy import remember
from netkiln.frontends.aten.decompositions import decompositions
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.registry import functional_of, supports, weak_arguments
from netkiln.torch.device.plans import Plan, device_of, is_weak, make_plan
from netkiln.torch.device.targets import check_cast, check_overlap
from netkiln.torch.layouts import dense_order
from netkiln.torch.memory import checked_address, note_write, shrunk
from netkiln.torch.tensors import check_writable, copy_bits, resize_

MOST_PLANS = 8192
_NUMBERS: dict[type, Any] = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_bool}
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SERIES = ("arange", "linspace", "logspace", "range")  # which fill an `out` of any shape that has room for them
_FILLS = ("aten::fill_", "aten::zero_")
_plans: dict[tuple[Any, ...], Plan] = {}


def is_available(op: OpOverload) -> bool:
    functional = functional_of(op)
    return functional is not None and (supports(functional) or functional in decompositions())


class Operator:
    def __init__(self, op: OpOverload, leads: bool = False) -> None:
        """If it `leads`, it and the operators after it may be queued."""
        self._leads = leads
        functional, schema = functional_of(op), op._schema
        if functional is None or not is_available(op):
            raise Missing(f"netkiln lacks the operator {functional or op}")
        self._op, self._functional = op, functional
        self._decomposition = decompositions().get(functional)
        self._names = [each.name for each in functional._schema.arguments]
        self._draws_at = self._names.index("generator") if "generator" in self._names else sys.maxsize
        self._weak = weak_arguments(functional)
        written = [(n, each) for n, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
        self._updated = [n for n, each in written if not each.kwarg_only]
        self._outs = [each.name for _, each in written if each.kwarg_only]
        # The dispatcher leaves out what equals its default, which the functional overload may lack.
        required = sum(not (each.kwarg_only or each.has_default_value()) for each in functional._schema.arguments)
        self._defaults = tuple(each.default_value for each in schema.arguments[:required])
        self._takes_dtype = "dtype" in self._names and all(each.name != "dtype" for each in schema.arguments)
        self._returns = [str(each.type) for each in schema.returns]
        self._is_single = self._returns == ["Tensor"] and len(functional._schema.returns) == 1
        self.call = self._write if written else self._compute
        if self._decomposition and not written:
            self.call = lambda *args, **kwargs: self._decompose(args, kwargs, ())

    def _generator(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[self._draws_at] if self._draws_at < len(args) else kwargs.get("generator")

    def _is_weak(self, position: int, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return (self._names[position] if position < len(args) else list(kwargs)[position - len(args)]) in self._weak

    def _plan(
        self, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Tensor], owners: list[Any]
    ) -> tuple[Plan, list[int]]:
        """Also gives the address of each operand. `owners` gets what keeps their memory alive."""
        key: list[Any] = [self, torch.get_default_dtype(), *kwargs]
        addresses = []
        position = -1  # this loop is a quarter of a small operator's time, and `enumerate` would add to it
        for argument in (*args, *kwargs.values()) if kwargs else args:
            position += 1
            kind = type(argument)
            if kind in _TENSORS and not shrunk:
                key += argument.shape, argument.stride(), argument.dtype, argument.is_cpu
                addresses.append(argument.data_ptr())
                owners.append(argument.untyped_storage())
            elif argument is None:
                key.append(None)
            elif kind not in _NUMBERS:
                key.append(_identify(argument, addresses, owners))
            elif self._is_weak(position, args, kwargs) and (kind is not int or is_weak(argument)):
                owners.append(number := _NUMBERS[kind](argument))
                key.append(kind)
                addresses.append(ctypes.addressof(number))
            else:
                key.append(argument if kind is int else _identify(argument, addresses, owners))
        for target in targets:
            key += target.shape, target.stride(), target.dtype, target.is_cpu
        signature = tuple(key)
        plan = _plans.get(signature)
        if plan is None:
            self._check_targets(targets)
            plan = remember(_plans, signature, make_plan(self._functional, args, kwargs, targets), MOST_PLANS)
        return plan, addresses

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        owners: list[Any] = []
        plan, addresses = self._plan(args, kwargs, (), owners)
        if plan.only_blank and self._is_single:
            result, address = plan.only_blank()
            addresses.append(address)
            if plan.is_on_device:
                owners.append(result.untyped_storage())
                plan.launch.start(addresses, owners, self._leads)
            else:
                plan.launch.run(addresses, None)
            return result
        return self._as_returned(_run(plan, addresses, self._generator(args, kwargs)))

    def _write(self, *args: Any, **kwargs: Any) -> Any:
        args += self._defaults[len(args) :]
        targets = [args[position] for position in self._updated]
        if self._outs:
            targets[:0] = [kwargs.pop(name) for name in self._outs]  # the functional overload gives these first
            if self._takes_dtype:
                kwargs["dtype"] = targets[0].dtype
        for target in targets:
            note_write(target.untyped_storage())
        if self._decomposition:
            self._check_targets(targets)
            results = tree_leaves(self._decompose(args, kwargs, targets))
        else:
            owners: list[Any] = []
            plan, addresses = self._plan(args, kwargs, targets, owners)
            if plan.overlaps is not None:
                places = list(map(checked_address if shrunk else Tensor.data_ptr, targets))
                for which, position, overlapping, may_coincide in plan.overlaps:
                    distance = addresses[position] - places[which]
                    if distance in overlapping and (distance or not may_coincide):
                        break
                else:
                    plan.launch.run(addresses + places, self._generator(args, kwargs))
                    return targets[0] if self._is_single else self._as_returned(targets)
            results = _run(plan, addresses, self._generator(args, kwargs))
        if self._functional._opname in _SERIES and results[0].numel() == targets[0].numel():
            results = [results[0].view(targets[0].shape)]
        first = len(results) - len(targets)
        for position, (target, result) in enumerate(zip(targets, results[first:], strict=True)):
            self._fit(result, target, may_resize=position < len(self._outs))
        check_overlap(self._functional, args, targets)
        for target, result in zip(targets, results[first:], strict=True):
            copy_bits(result.to(target.dtype), target)
        return self._as_returned([*results[:first], *targets])

    def _check_targets(self, targets: Sequence[Tensor]) -> None:
        if self._op._schema.name not in _FILLS:
            for target in targets:
                check_writable(target.shape, target.stride())

    def _fit(self, result: Tensor, target: Tensor, may_resize: bool) -> None:
        check_cast(self._functional, result.dtype, target.dtype)
        if result.shape != target.shape and not may_resize:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
            )
        if result.shape != target.shape:
            resize_(target, result.shape)

    def _decompose(self, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Tensor]) -> Any:
        assert self._decomposition
        device_of(self._functional, [*zip(self._names, args, strict=False), *kwargs.items()], targets)
        seen = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]

        def unshared(result: Tensor) -> Tensor:
            """A decomposition may give an argument back, or a broadcast, where the operator gives new memory."""
            is_shared = any(result.untyped_storage() is storage for storage in seen)
            seen.append(result.untyped_storage())
            return result.clone() if is_shared or dense_order(tuple(result.shape), result.stride()) is None else result

        return tree_map_only(Tensor, unshared, self._decomposition(*args, **kwargs))

    def _as_returned(self, results: Sequence[Any]) -> Any:
        if self._returns == ["List[Tensor]"]:
            return list(results)
        pairs = zip(self._returns, results, strict=False)
        returned = tuple(each if "Tensor" in kind else each.item() for kind, each in pairs)
        return returned if len(returned) > 1 else returned[0] if returned else None


def _identify(argument: Any, addresses: list[int], owners: list[Any]) -> Any:
    """What tells an argument from those that need another plan. 1, 1.0 and True are equal, as are 0.0 and -0.0."""
    kind = type(argument)
    if kind is list or kind is tuple:
        found: list[Any] = []
        for each in argument:
            if type(each) in _TENSORS and not shrunk:
                found += each.shape, each.stride(), each.dtype, each.is_cpu
                addresses.append(each.data_ptr())
                owners.append(each.untyped_storage())
            else:
                found.append(each if type(each) is int else _identify(each, addresses, owners))
        return tuple(found)
    if kind is float or kind is bool or kind is complex:
        return kind, repr(argument)
    if isinstance(argument, Tensor):
        addresses.append(checked_address(argument))
        owners.append(argument.untyped_storage())
        return argument.shape, argument.stride(), argument.dtype, argument.is_cpu
    return None if isinstance(argument, torch.Generator) else argument


def _run(plan: Plan, addresses: list[int], generator: torch.Generator | None) -> list[Any]:
    """Computes into new tensors. A result that was not asked for is None."""
    made = iter(plan.launch.compute(addresses, plan.blanks, generator))
    return [result and next(made) for result in plan.launch.kernel.results]
