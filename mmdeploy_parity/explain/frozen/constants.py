"""Tell which layers hold a frozen constant, where its value is unknown and so cannot be imitated.

Such a layer computes one thing in an export that is traced on the very call that it is run on, and another in one
that is traced after other calls, or on other values.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx

from mmdeploy_parity.explain.frozen.exports import Exports
from mmdeploy_parity.explain.frozen.imitation import Run, Site
from mmdeploy_parity.explain.frozen.search import FrozenSearch
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.explain.trace.tracer import DEPARTURE, Tracer
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.state import preserving


class FrozenConstants:
    """The exports are made when the first layer is asked about.

    Args:
        witness: The arguments of a sample on which the file is wrong.
        state: The attributes through which a call changes the next one's results.
    """

    def __init__(self, exports: Exports, search: FrozenSearch, witness: Arrays, state: list[Site]):
        self._exports, self._search, self._witness, self._state = exports, search, witness, state
        self._other = other_values(witness)

    def sites_behind(self, layer: Layer) -> list[Site]:
        """Return the sites whose freezing makes a layer depart, with those in its own module first."""
        for sites, departing in self._findings:
            if _name(layer) in departing:
                return sorted(sites, key=lambda site: site.module != layer.module)
        return []

    @cached_property
    def _findings(self) -> list[tuple[list[Site], set]]:
        exports = self._exports
        reads = [site for site in self._search.deciding(self._witness, self._other) if site.role == 'value']
        controls = [(reads, exports.traced_with(self._other))] if reads else []
        if self._state:
            with preserving(exports.module):
                self._search.run({}, self._other, carries_state=True)
                controls.append((self._state, exports.traced_with(self._witness)))
        own = controls and exports.traced_with(self._witness)
        if not own:
            return []
        errors = self._errors(own)
        return [(sites, _changed(errors, self._errors(graph))) for sites, graph in controls if graph]

    def _errors(self, graph: onnx.ModelProto) -> dict[object, float]:
        module, feed = self._exports.module, self._exports.feed(graph, self._witness)

        def forward(_: Arrays) -> Arrays:
            return Run(module, {})(self._witness)

        tracer = Tracer(module, graph, forward, feed)
        tracer.add_sample(forward, feed)
        return {_name(layer): error.own or float(error.departs) for layer, error in zip(tracer.layers, tracer.errors())}


def other_values(inputs: Arrays) -> Arrays:
    """Return inputs with other statistics. Whole numbers may be indices, and are only moved."""
    flipped = map(np.flip, inputs)
    return [np.array(array / 2 + 0.1 if array.dtype.kind == 'f' else array, array.dtype) for array in flipped]


def _changed(before: Mapping[object, float], after: Mapping[object, float]) -> set:
    return {name for name, error in after.items() if abs(error - before.get(name, 0)) > DEPARTURE}


def _name(layer: Layer) -> object:
    """Return what identifies a layer in every export."""
    return layer.port or layer.stretch.target
