"""Save what a module holds, see what a call changes, and put it back. Needs no OpenMMLab package."""

from __future__ import annotations

import inspect
import logging
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

_TABLES = ('_buffers', '_parameters', '_modules')
# What every module has, which is mostly a dozen tables of hooks.
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
# An object in an attribute can be a cache or a tracker. Beyond that lie a trainer and the rest of the process.
_OBJECT_DEPTH = 2
_ABSENT = object()


class Attribute(NamedTuple):
    """An attribute, a buffer or a parameter, with the path of the module that has it."""

    module: str
    name: str

    def __str__(self) -> str:
        return f'{self.module}.{self.name}'.lstrip('.')


class Snapshot:
    """The attributes of a module and of its submodules, with all that their tensors and containers hold.

    Args:
        weights: Whether to copy the values of trainable parameters too, and the hooks. A call changes neither.
    """

    def __init__(self, module: torch.nn.Module, *, weights: bool = False):
        self._tables: list[tuple[str, dict, dict]] = []
        self._contents: list[tuple[Attribute, _Contents]] = []
        self._weights = weights
        self._seen: set[int] = set()
        for path, part in module.named_modules():
            # A scripted module keeps its tensors in C++, and only their values can change.
            tables = [table for table in (vars(part), *map(vars(part).get, _TABLES)) if isinstance(table, dict)]
            self._tables += [(path, table, dict(table)) for table in tables]
            held = [*part.named_buffers(recurse=False), *part.named_parameters(recurse=False), *vars(part).items()]
            for name, value in held:
                if name not in (_TABLES if weights else _TORCHS_OWN):
                    self._save(Attribute(path, name), value, _OBJECT_DEPTH)

    def changes(self) -> list[Attribute]:
        """Return the attributes that have other values now."""
        changed = [attribute for attribute, contents in self._contents if contents.has_changed()]
        for path, table, saved in self._tables:
            names = (
                name for name in {**saved, **table} if not _same(saved.get(name, _ABSENT), table.get(name, _ABSENT))
            )
            changed += [Attribute(path, name) for name in names]
        return list(dict.fromkeys(changed))

    def restore(self, but: Collection[Attribute] = ()) -> None:
        """Put the same objects back, with the values that they had."""
        for path, table, saved in self._tables:
            kept = {one.name: table[one.name] for one in but if one.module == path and one.name in table}
            table.clear()
            table.update({**saved, **kept})
        for attribute, contents in self._contents:
            if attribute not in but:
                contents.restore()

    def _save(self, attribute: Attribute, value: Any, depth: int) -> None:
        if isinstance(value, (*_PLAIN, torch.nn.Module)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (torch.Tensor, np.ndarray)):
            self._save_numbers(attribute, value)
            return
        if depth and _is_record(value):
            value, depth = vars(value), depth - 1
        if isinstance(value, (dict, list, deque, set)):
            self._contents.append((attribute, _Items(value)))
        if isinstance(value, (dict, list, deque, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                self._save(attribute, item, depth)

    def _save_numbers(self, attribute: Attribute, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._contents += [(attribute, _ArrayValues(value))] if value.dtype.kind in 'biufc' else []
            return
        is_weight = isinstance(value, torch.nn.Parameter) and value.requires_grad
        is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
        if is_dense and (self._weights or not is_weight):
            self._contents.append((attribute, _TensorValues(value)))


@contextmanager
def preserving(module: torch.nn.Module, *, weights: bool = False) -> Iterator[Snapshot]:
    """Undo whatever the block does to a module."""
    snapshot = Snapshot(module, weights=weights)
    try:
        yield snapshot
    finally:
        snapshot.restore()


class _Contents:
    """What one mutable object held."""

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError


class _TensorValues(_Contents):
    def __init__(self, tensor: torch.Tensor):
        self._tensor = tensor
        self._memory = tensor.data
        self._values = tensor.data.clone()

    def has_changed(self) -> bool:
        return not _same(self._tensor.data, self._values)

    def restore(self) -> None:
        if not _same(self._memory, self._values):
            self._memory.copy_(self._values)
        if (self._tensor.data_ptr(), self._tensor.shape) != (self._memory.data_ptr(), self._memory.shape):
            self._tensor.data = self._memory


class _ArrayValues(_Contents):
    def __init__(self, array: np.ndarray):
        self._array = array
        self._values = array.copy()

    def has_changed(self) -> bool:
        return not np.array_equal(self._array, self._values, equal_nan=True)

    def restore(self) -> None:
        if self.has_changed():
            self._array[...] = self._values


class _Items(_Contents):
    def __init__(self, container: Any):
        self._container = container
        self._items = self._current()

    def has_changed(self) -> bool:
        current = self._current()
        return len(current) != len(self._items) or not all(map(_same, current, self._items))

    def restore(self) -> None:
        container, current = self._container, self._current()
        if list(map(id, current)) == list(map(id, self._items)):
            return
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(self._items[::2], self._items[1::2])))
        elif isinstance(container, set):
            container.update(self._items)
        else:
            container.extend(self._items)

    def _current(self) -> list:
        """A dict's keys and values come in turn."""
        if isinstance(self._container, dict):
            return [part for pair in dict.items(self._container) for part in pair]
        return list(self._container)


def _is_record(value: Any) -> bool:
    """Whether an object holds data of its own, and is not code or a service that the whole process shares."""
    is_shared = inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, logging.Logger)
    is_container = isinstance(value, (dict, list, deque, set, tuple))
    return hasattr(value, '__dict__') and not (is_shared or is_container or inspect.isroutine(value))


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        is_dense = first.layout == second.layout == torch.strided
        return is_dense and (torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True))
    return isinstance(first, _PLAIN) and type(first) is type(second) and first == second
