"""In-place writes to tensors that share their memory, which a trace takes for unrelated tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch


class TorchCall(NamedTuple):
    """A call of one of torch's functions, methods or properties."""

    function: Any
    args: tuple
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """A property has its own name when it is read, and ``data=`` when it is set."""
        name = getattr(self.function, '__name__', '')
        if name in ('__get__', '__set__'):
            return getattr(self.function.__self__, '__name__', '') + '=' * (name == '__set__')
        return name.partition('.')[0]  # An operator's name ends in that of its overload.

    @property
    def subject(self) -> torch.Tensor | None:
        return self.args[0] if self.args and torch.is_tensor(self.args[0]) else None

    @property
    def written(self) -> torch.Tensor | None:
        """The tensor whose values it changes."""
        name = self.name
        is_method = name.endswith('_') and not name.endswith('__') and name not in _KEEP_THE_VALUES
        return self.subject if is_method or name in _WRITING_OPERATORS or self.kwargs.get('inplace') else None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


_WRITING_OPERATORS = frozenset(
    {'__setitem__', '__iadd__', '__isub__', '__imul__', '__itruediv__', '__ipow__', '__iand__', '__ior__', '__ixor__'}
)
# Their results have no ``_base``, or as operators have none yet.
_ALIASING = frozenset({'data', 'detach', 'select', 'slice', 'unsqueeze'})
_KEEP_THE_VALUES = frozenset({'detach_', 'requires_grad_', 'squeeze_', 't_', 'transpose_', 'unsqueeze_'})


def intercepting(handle: Callable[[TorchCall], Any]) -> AbstractContextManager:
    """Have ``handle`` make every call of torch. Its own calls are not intercepted."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            return handle(TorchCall(function, args, kwargs or {}))

    return Mode()


@contextmanager
def intercepting_all(handle: Callable[[TorchCall], Any]) -> Iterator[None]:
    """Likewise, outside a trace. In torch 2.1, ``x[0]`` and ``x[mask]`` show only as the operators that they run."""
    from torch.utils._python_dispatch import TorchDispatchMode  # Only a search needs it.

    busy: list[TorchCall] = []

    def outermost(call: TorchCall) -> Any:
        if busy:
            return call.run()
        busy.append(call)
        try:
            return handle(call)
        finally:
            busy.clear()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            return outermost(TorchCall(operator, args, kwargs or {}))

    with Operators(), intercepting(outermost):
        yield


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def views_in(call: TorchCall, result: Any) -> list[torch.Tensor]:
    """Return the results that are other tensors than the call's subject, in that one's memory."""
    subject = call.subject
    if subject is None:
        return []
    base = subject if subject._base is None else subject._base
    others = (tensor for tensor in tensors_in(result) if tensor is not subject)
    return [tensor for tensor in others if tensor._base is base or call.name in _ALIASING]


class _View(NamedTuple):
    """How a view was taken: as result number ``position`` of ``call``."""

    tensor: torch.Tensor
    call: TorchCall
    position: int

    def taken_from(self, parent: torch.Tensor) -> torch.Tensor:
        result = self.call.function(parent, *self.call.args[1:], **self.call.kwargs)
        return list(tensors_in(result))[self.position]


@contextmanager
def writing_through(module: torch.nn.Module) -> Iterator[None]:
    """Show a trace of the module each write to a view arrive in its base, and in that one's other views."""
    writes = _WriteThrough()
    # Only the call is intercepted, and not the exporter's work around it.
    with ExitStack() as call:

        def begin(*_: Any) -> None:
            call.enter_context(intercepting(writes))

        def end(_: Any, __: Any, outputs: Any) -> None:
            call.close()
            writes.refresh_all(outputs)

        with module.register_forward_pre_hook(begin), module.register_forward_hook(end):
            yield


class _WriteThrough:
    """Makes torch's calls. Its extra operations change no value, and only tell the trace where each comes from."""

    def __init__(self) -> None:
        self._views: dict[int, _View] = {}
        self._outdated: set[int] = set()

    def __call__(self, call: TorchCall) -> Any:
        if call.name in ('data', 'detach'):
            return call.subject
        if call.name == 'data=':
            call = TorchCall(torch.Tensor.copy_, call.args, {})
        for tensor in tensors_in([call.args, call.kwargs]):
            self._refresh(tensor)
        result = call.run()
        if call.written is not None:
            self._pass_on(call.written)
        for view in views_in(call, result):
            index = next(index for index, tensor in enumerate(tensors_in(result)) if tensor is view)
            self._views[id(view)] = _View(view, call, index)
        return result

    def refresh_all(self, outputs: Any) -> None:
        for tensor in tensors_in(outputs):
            self._refresh(tensor)

    def _refresh(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._outdated:
            self._outdated.remove(id(tensor))
            view = self._views[id(tensor)]
            self._refresh(view.call.args[0])
            tensor.copy_(view.taken_from(view.call.args[0]).clone())

    def _pass_on(self, written: torch.Tensor) -> None:
        tensor, current = written, {id(written)}
        while view := self._views.get(id(tensor)):
            parent = view.call.args[0]
            places = view.taken_from(torch.arange(parent.numel(), device=parent.device).view_as(parent))
            merged = parent.reshape(-1).scatter(0, places.reshape(-1), tensor.reshape(-1))
            parent.copy_(merged.view_as(parent))
            tensor = parent
            current.add(id(tensor))
        self._outdated |= {key for key in self._views.keys() - current if self._root(self._views[key]) is tensor}

    def _root(self, view: _View) -> torch.Tensor:
        parent = view.call.args[0]
        return self._root(self._views[id(parent)]) if id(parent) in self._views else parent
