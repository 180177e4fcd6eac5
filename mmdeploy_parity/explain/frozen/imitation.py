"""Run a module as its trace would: with some of Python's decisions fixed, and some writes lost."""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch.nn.modules.batchnorm import _NormBase

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes import frozen as causes
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.frozen.source import Line, Role, calling_line, line_using, role_of
from mmdeploy_parity.explain.trace.operations import VALUE_READS
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import run_module
from mmdeploy_parity.models.state import Attribute, preserving
from mmdeploy_parity.models.writes import TorchCall, intercepting_all, tensors_in, views_in

# A trace takes what .data gives for a constant. The operator is how torch.Tensor([...]) reads.
_VALUE_READS = VALUE_READS | {'data', '_local_scalar_dense'}
_CONSTRUCTORS = frozenset({'as_tensor', 'new_tensor', 'tensor'})
# These read values too, where a tensor's length depends on some.
_SIZE_READS = frozenset({'__len__', 'numel', 'shape', 'size', 'unbind'})
_SELECTIONS = frozenset({'argwhere', 'masked_select', 'nms', 'nonzero', 'unique', 'unique_consecutive'})
_NORMS = frozenset({'batch_norm', 'instance_norm'})
_DROPOUTS = frozenset({'alpha_dropout', 'dropout', 'dropout1d', 'dropout2d', 'dropout3d', 'feature_alpha_dropout'})
# A wrong answer can keep a loop from ending.
_MOST_CALLS = 200_000

ROOT = '(the model itself)'


@dataclass(frozen=True)
class Site:
    """A place at which a trace can freeze something.

    Attributes:
        module: The path of the module whose code it is.
        name: The function that is called there, or the attribute that is used.
    """

    kind: Literal['mode', 'state', 'read', 'write']
    module: str
    line: Line | None
    name: str

    @cached_property
    def role(self) -> Role:
        role = role_of(self.line) if self.line else 'value'
        return 'branch' if role == 'value' and self.name == '__bool__' else role

    @property
    def cause(self) -> type[Cause]:
        by_kind = dict(mode=causes.ExportedInTrainMode, state=causes.TracedStateConstant, write=causes.InplaceWriteLost)
        by_role = dict(loop=causes.TracedLoop, value=causes.TracedValueConstant)
        return by_kind.get(self.kind) or by_role.get(self.role, causes.TracedBranch)

    @property
    def place(self) -> str:
        path = str(Attribute(self.module, self.name)) if self.kind == 'state' else self.module
        if self.line is None:
            return path or ROOT
        return f'{path} ({self.line.short})' if path else self.line.short


# What is frozen. A read has the answers that it gives in turn, and state may have the value that each call starts from.
Hypothesis = Mapping[Site, tuple]


class Run:
    """One call of the module.

    Attributes:
        outputs: Empty if the call has raised.
        sites: Each that it came to. A read has the answers that the data gave.
    """

    def __init__(self, module: torch.nn.Module, hypothesis: Hypothesis):
        self.outputs: Arrays = []
        self.sites: dict[Site, list] = defaultdict(list)
        self._module, self._hypothesis = module, hypothesis
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._trains = any(site.kind == 'mode' for site in hypothesis)
        self._from_data, self._selected, self._shared = _Marks(), _Marks(), _Marks()
        self._calls = 0

    def __call__(self, inputs: Arrays, *, carries_state: bool = False) -> Arrays:
        module = self._module
        with (
            nullcontext() if carries_state else preserving(module),
            training(module, self._hypothesis),
            module.register_forward_pre_hook(lambda _, arguments: self._from_data.add(arguments)),
            intercepting_all(self._make),
        ):
            for site, values in self._hypothesis.items():
                if site.kind == 'state' and values:
                    setattr(module.get_submodule(site.module), site.name, copy.deepcopy(values[0]))
            self.outputs = run_module(module, inputs)
        return self.outputs

    def _make(self, call: TorchCall) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS and self._hypothesis:
            raise RunnerError('With these answers, a loop does not end.')
        name = call.name
        if self._trains and name in _DROPOUTS:  # ONNX Runtime takes dropout out of a file.
            return call.subject
        if name in _NORMS:
            self._visit('mode', name)
        if self._is_lost(call):
            return self._without_sharing(call)
        result = call.run()
        self._follow(call, result)
        return self._answer(name, result) if self._reads(call) else result

    def _visit(self, kind: Any, name: str) -> Site | None:
        found = calling_line(self._paths)
        site = found and Site(kind, *found, name)
        if site:
            self.sites.setdefault(site, [])
        return site

    def _is_lost(self, call: TorchCall) -> bool:
        may_be = call.name in ('data=', 'numpy') or (call.written is not None and self._shared.has(call.written))
        return may_be and self._visit('write', call.name) in self._hypothesis

    def _without_sharing(self, call: TorchCall) -> Any:
        if call.name == 'data=':
            return None
        if call.written is None:
            return call.run().copy()
        if call.name in ('copy_', 'fill_', 'index_put_') and hasattr(call.function, 'overloadpacket'):
            return call.written  # An operator cannot move its tensor, which is a slice that nothing else reads.
        call.written.data = call.written.clone()
        return call.run()

    def _follow(self, call: TorchCall, result: Any) -> None:
        """Mark the tensors that depend on the inputs, whose length does, and that share their memory."""
        arguments = list(tensors_in([call.args, call.kwargs]))
        if self._from_data.has(arguments):
            self._from_data.add([result, call.written, getattr(call.written, '_base', None)])
            if _selects(call) or self._selected.has(arguments):
                self._selected.add(result)
        if views := views_in(call, result):
            self._shared.add([call.subject, views])

    def _reads(self, call: TorchCall) -> bool:
        if call.name in _CONSTRUCTORS:
            return self._from_data.has([value for value in call.args if isinstance(value, (list, tuple))])
        if call.name in _VALUE_READS:
            return self._from_data.has(call.args)
        return call.name in _SIZE_READS and self._selected.has(call.subject)

    def _answer(self, name: str, result: Any) -> Any:
        site = self._visit('read', name)
        if site is None:
            return result
        given, fixed = self.sites[site], self._hypothesis.get(site, ())
        given.append(len(result) if name == 'unbind' else copy.deepcopy(result))
        if len(given) > len(fixed):
            return result
        answer = fixed[len(given) - 1]
        if name == 'unbind' and answer != len(result):
            raise RunnerError(f'The trace has split a tensor into {answer} parts, and this one has {len(result)}.')
        return result if name == 'unbind' else copy.deepcopy(answer)


def _selects(call: TorchCall) -> bool:
    if call.name in ('__getitem__', 'index'):
        return any(index.dtype == torch.bool for index in tensors_in(call.args[1:]))
    return call.name in _SELECTIONS or (call.name == 'where' and len(call.args) + len(call.kwargs) == 1)


class _Marks:
    """A set of tensors that keeps none alive. A tensor cannot be a weak key, since its == is elementwise."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def add(self, tensors: Any) -> None:
        self._tensors.update((id(tensor), tensor) for tensor in tensors_in(tensors))

    def has(self, tensors: Any) -> bool:
        return any(id(tensor) in self._tensors for tensor in tensors_in(tensors))


@contextmanager
def training(model: torch.nn.Module, hypothesis: Hypothesis) -> Iterator[None]:
    """Put the modules that a hypothesis names into train mode, without their children."""
    modules = [model.get_submodule(site.module) for site in hypothesis if site.kind == 'mode']
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


def mode_sites(model: torch.nn.Module, called: Mapping[Site, list]) -> list[Site]:
    """Return the modules that compute something else in train mode. A norm has the line that calls it."""
    lines = {site.module: site.line for site in called if site.kind == 'mode'}
    sites = []
    for path, module in model.named_modules():
        if line := line_using(module, 'training'):
            sites.append(Site('mode', path, line, 'training'))
        elif isinstance(module, _NormBase) and module.track_running_stats:
            sites.append(Site('mode', path, lines.get(path), 'norm'))
    return sites
