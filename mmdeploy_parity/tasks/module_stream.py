"""Call a module on its samples as its owner's program would: in turn, with what it keeps from call to call."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import Exporter, run_module
from mmdeploy_parity.models.state import Attribute, Snapshot, preserving
from mmdeploy_parity.store.spool import Spool
from mmdeploy_parity.tasks.tensors import TensorSample


class ModuleStream:
    """Gives a sample the same outputs however often it is asked, and leaves the module in its first state.

    Attributes:
        changed: The attributes that the calls have changed.
        keeps_changing: Whether the latest call has changed any. A cache that is filled once does not.
        cure: A way of exporting that an experiment has shown to keep what the usual one freezes.
    """

    def __init__(self, module: torch.nn.Module):
        self.module = module
        self.changed: list[Attribute] = []
        self.keeps_changing = False
        self.cure: Exporter | None = None
        # Samples are known by what gives their arrays, since an altered copy of one keeps its name.
        self._waiting: set[object] = set()
        self._called: dict[object, int | None] = {}
        self._outputs = Spool()
        self._latest: Snapshot | None = None

    def include(self, samples: Iterable[TensorSample]) -> None:
        """Make samples part of the stream, in the order in which they are first run. Others start afresh."""
        self._waiting.update(sample.inputs for sample in samples if sample.inputs not in self._called)

    def afresh(self, arguments: Arrays) -> Arrays:
        with preserving(self.module):
            return run_module(self.module, arguments)

    def outputs(self, sample: TensorSample) -> Arrays:
        if sample.inputs in self._waiting:
            return self._advance(sample)
        position = self._called.get(sample.inputs)
        return self.afresh(sample.inputs()) if position is None else self._outputs[position]

    def _advance(self, sample: TensorSample) -> Arrays:
        latest = self._latest
        with preserving(self.module) as first:
            if latest:
                latest.restore()
            outputs = run_module(self.module, sample.inputs())
            changes = (latest or first).changes()
            self._latest = Snapshot(self.module) if changes else latest
        self.changed, self.keeps_changing = list(dict.fromkeys([*self.changed, *changes])), bool(changes)
        self._waiting.remove(sample.inputs)
        self._called[sample.inputs] = len(self._outputs) if latest else None
        if latest:
            self._outputs.append(outputs)
        return outputs
