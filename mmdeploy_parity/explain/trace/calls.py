"""Watch the tensors that go into and come out of a PyTorch model's modules."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

OUTPUT = -1


class ModuleTensor(NamedTuple):
    """One tensor at one call of a module.

    Attributes:
        call: How often the module has been called before.
        position: The index of the argument, or `OUTPUT`.
    """

    module: str
    call: int
    position: int


@dataclass
class Call:
    """A call of a module that called no other.

    Attributes:
        scope: The name that the exporter gives the call, before it numbers repeats.
        inputs: For each tensor argument, the port that last had that very tensor, if any.
        shapes: Those of its tensors, by position.
    """

    module: str
    number: int
    scope: str
    inputs: dict[int, ModuleTensor | None] = field(default_factory=dict)
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    is_leaf: bool = True

    def port(self, position: int = OUTPUT) -> ModuleTensor:
        return ModuleTensor(self.module, self.number, position)


def first_tensor(output: Any) -> torch.Tensor | None:
    """Return a module's result. Attention returns it in a tuple, with its weights."""
    first = output[0] if isinstance(output, tuple) and output else output
    return first if isinstance(first, torch.Tensor) else None


@contextmanager
def _hooked(model: torch.nn.Module, before: Callable, after: Callable) -> Iterator[None]:
    with ExitStack() as stack:
        for path, module in model.named_modules():
            if path:
                stack.enter_context(module.register_forward_pre_hook(partial(before, path)))
                stack.enter_context(module.register_forward_hook(partial(after, path)))
        yield


def record_calls(model: torch.nn.Module, forward: Callable[[], Any]) -> list[Call]:
    """Run the model once, and return its innermost module calls in order."""
    leaves: list[Call] = []
    stack: list[Call] = []
    counts: Counter[str] = Counter()
    # A tensor cannot be a weak key, since its == is elementwise.
    seen_at: dict[int, tuple[weakref.ref, ModuleTensor]] = {}

    def last_port(tensor: torch.Tensor) -> ModuleTensor | None:
        reference, port = seen_at.get(id(tensor), (None, None))
        return port if reference and reference() is tensor else None

    def before(path: str, _: Any, arguments: tuple) -> None:
        call = Call(path, counts[path], f'{stack[-1].scope if stack else ""}/{_local_name(path)}')
        call.inputs = {index: last_port(value) for index, value in enumerate(arguments) if torch.is_tensor(value)}
        call.shapes = {index: tuple(arguments[index].shape) for index in call.inputs}
        counts[path] += 1
        if stack:
            stack[-1].is_leaf = False
        stack.append(call)

    def after(path: str, _: Any, arguments: tuple, output: Any) -> None:
        call, tensor = stack.pop(), first_tensor(output)
        if call.is_leaf and tensor is not None:
            call.shapes[OUTPUT] = tuple(tensor.shape)
            leaves.append(call)
            seen_at[id(tensor)] = weakref.ref(tensor), call.port()

    with _hooked(model, before, after):
        forward()
    return leaves


def _local_name(path: str) -> str:
    """Shorten ``neck.fpn_convs.0`` to ``fpn_convs.0``, as the exporter does."""
    parts = path.split('.')
    start = max((index for index, part in enumerate(parts) if not part.isdigit()), default=0)
    return '.'.join(parts[start:])


@contextmanager
def watching(
    model: torch.nn.Module, visit: Callable[[ModuleTensor, torch.Tensor], torch.Tensor | None]
) -> Iterator[None]:
    """Show ``visit`` every module's tensors as they pass. A tensor that it returns takes their place."""
    counts: Counter[str] = Counter()

    def visited(port: ModuleTensor, value: Any) -> Any:
        replacement = visit(port, value) if torch.is_tensor(value) else None
        return value if replacement is None else replacement

    def before(path: str, _: Any, arguments: tuple) -> tuple:
        return tuple(visited(ModuleTensor(path, counts[path], index), value) for index, value in enumerate(arguments))

    def after(path: str, _: Any, arguments: tuple, output: Any) -> Any:
        port = ModuleTensor(path, counts[path], OUTPUT)
        counts[path] += 1
        if type(output) is tuple and output:
            return (visited(port, output[0]), *output[1:])
        return visited(port, output)

    with _hooked(model, before, after):
        yield
