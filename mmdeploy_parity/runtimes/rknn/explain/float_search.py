"""Find what keeps an fp16 build from agreeing: values that fp16 cannot hold, or a faulty operator."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.general import Fp16Cancellation, Fp16Overflow, Fp16Underflow, OperatorMismatch
from mmdeploy_parity.graph.parts import Values
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments, host_nodes
from mmdeploy_parity.runtimes.rknn.explain.fp16 import Site, emulate, scan
from mmdeploy_parity.runtimes.rknn.explain.fp16_limits import exceeded_limit, is_near_limits, rounding_error
from mmdeploy_parity.runtimes.rknn.explain.operators import (
    OWN_ERROR_LIMIT,
    bisect_graph,
    first_true,
    smallest_failing,
    write_reproducer,
)
from mmdeploy_parity.runtimes.rknn.explain.trace import Trace, trace_layers, worst_sample

_TRACES = 3


class FloatSearch:
    """Moves suspect nodes to the host, cause by cause, until the simulator agrees with ONNX Runtime.

    Args:
        base: The changes that every run has: those of the feed, and for an int8 model the switch to fp16.
    """

    def __init__(self, experiments: BuildExperiments, base: Sequence[BuildChange]):
        self._experiments, self._base = experiments, list(base)
        self._scanned = scan(
            experiments.graph, experiments.progress.track(experiments.case.inputs, 'Scanning the ranges')
        )
        self._chosen: dict[type[Cause], list[Site]] = {}
        self._made: dict[tuple[Site, ...], BuildChange] = {}
        self._values: dict[str, Values] = {}
        self._failing: dict[str, tuple[list[str], float] | None] = {}

    def run(self) -> list[BuildChange]:
        """Return a change for each cause that may be at work. The caller finds out which are needed."""
        self._choose_scanned_sites()
        self._choose_traced_sites()
        order = list(self._experiments.graph.nodes)
        for sites in self._chosen.values():
            sites.sort(key=lambda site: order.index(site.key))
        if self._passes():
            for chosen in reversed(list(self._chosen)):
                self._drop_harmless(chosen)
        return self._changes()

    def _choose_scanned_sites(self) -> None:
        """Move the nodes whose values fp16 cannot hold to the host, cause by cause, while the run still fails."""
        for cause in (Fp16Overflow, Fp16Underflow, Fp16Cancellation):
            sites = [site for site in self._scanned if site.cause is cause and not site.inside]
            if sites and not self._passes() and (cause is Fp16Overflow or self._emulation_fails()):
                # Each return from the host to the simulator costs a run of the whole build, so try fewer sites first.
                self._chosen[cause] = self._from_first_harmful(sites)
                if self._chosen[cause] != sites and not self._passes():
                    self._chosen[cause] = sites

    def _from_first_harmful(self, sites: list[Site]) -> list[Site]:
        """Drop the leading sites whose nodes lose little to rounding on the worst sample, unless that is all."""
        experiments, graph = self._experiments, self._experiments.graph
        if len(sites) > 1:
            with experiments.attempt('The fp16 emulation'):
                values = graph.values(worst_sample(experiments, self._base))
                for position, site in enumerate(sites):
                    if not rounding_error(graph, site.nodes, values) <= OWN_ERROR_LIMIT:
                        return sites[position:]
        return sites

    def _choose_traced_sites(self) -> None:
        """Move the nodes that a trace shows to be wrong. One fault can hide the next, so it may take several."""
        for _ in range(_TRACES):
            found: list[Site] = []
            if not self._passes():
                with self._experiments.attempt('The layer trace'):
                    found = self._traced_sites(trace_layers(self._experiments, [*self._base, *self._changes()]))
            if not found:
                return
            for site in found:
                self._chosen.setdefault(site.cause, []).append(site)

    def signs(self) -> list[BuildChange]:
        """Return what the scan alone speaks for, before any build."""
        overflows = tuple(site for site in self._scanned if site.cause is Fp16Overflow and not site.inside)
        return [self._change(overflows)] if overflows else []

    def rivals(self, change: BuildChange) -> list[str]:
        """Name what else would explain an operator's error. It must be wrong alone, on values that fp16 holds."""
        if not isinstance(change.cause, OperatorMismatch):
            return []
        key, graph = change.tensor, self._experiments.graph
        with self._experiments.attempt('The build of one operator'):
            failing = self._smallest_failing(key)
            if failing is None or failing[0] != [key]:
                return ['the nodes before it, since it is right when it is built alone']
            return ["fp16's range"] if is_near_limits(graph, key, self._values[key]) else []
        return ['the nodes before it, since it could not be built alone']

    def reproducer(self) -> Path | None:
        for site in self._chosen.get(OperatorMismatch, [])[:1]:
            if failing := self._failing.get(site.key):
                return write_reproducer(self._experiments, self._base, failing[0], self._values[site.key])
        return None

    def _changes(self) -> list[BuildChange]:
        return [self._change(tuple(sites)) for sites in self._chosen.values() if sites]

    def _change(self, sites: tuple[Site, ...]) -> BuildChange:
        if sites not in self._made:
            first, nodes = sites[0], frozenset().union(*(site.nodes for site in sites))
            more = f' The same may happen at {plural(len(sites) - 1, "later node")}.' if sites[1:] else ''
            method = f'Ran {plural(len(nodes), "node")} in fp32 on the host, and the rest in the simulator.'
            where = self._experiments.names.place(first.key)
            self._made[sites] = BuildChange(
                first.cause(), where, first.evidence + more, method, host_nodes=nodes, tensor=first.key
            )
        return self._made[sites]

    def _passes(self) -> bool:
        return self._experiments.judge([*self._base, *self._changes()]).passes

    def _emulation_fails(self) -> bool:
        experiments = self._experiments
        with experiments.attempt('The fp16 emulation'):
            return not experiments.case.judge(
                emulate(experiments.graph, experiments.case.inputs, host_nodes(self._changes()))
            ).passes
        return True

    def _departing_nodes(self, trace: Trace) -> list[str]:
        """Return the nodes that are wrong on correct inputs. If tracing hides the fault, bisect the graph for it."""
        experiments, hosted = self._experiments, host_nodes(self._changes())
        keys = [experiments.graph.producer[name] for name in trace.simulated if trace.own(name) > OWN_ERROR_LIMIT]
        outputs = [name for name in experiments.graph.outputs if name in trace.simulated]
        if not keys and not hosted and all(trace.accumulated(name) <= OWN_ERROR_LIMIT for name in outputs):
            keys = list(filter(None, [bisect_graph(experiments, self._base, trace.expected, 4 * OWN_ERROR_LIMIT)]))
        return list(dict.fromkeys(keys))

    def _traced_sites(self, trace: Trace) -> list[Site]:
        found: list[Site] = []
        for key in self._departing_nodes(trace):
            known = [site for site in self._scanned if key in site.nodes and site.cause is not Fp16Cancellation]
            # A faulty operator can lie near tiny values by chance, but it is not their first victim.
            known = [site for site in known if site.key == key or not self._is_plain(key, trace)]
            found += known[:1] or self._mismatch(key, trace.expected, found)
        return list(dict.fromkeys(found))

    def _is_plain(self, key: str, trace: Trace) -> bool:
        """Tell whether a node's result is of a size that fp16 holds well."""
        return 1e-2 < float(abs(trace.expected[key]).mean()) < 1e3 and trace.own(key) < 10

    def _mismatch(self, key: str, values: Values, found: Sequence[Site]) -> list[Site]:
        graph = self._experiments.graph
        operator = graph.nodes[key].op_type
        values = self._values.setdefault(key, values)
        # Each confirmation takes a build, and a network repeats its layers. The one that is named gets its own.
        if any(site.cause is OperatorMismatch and graph.nodes[site.key].op_type == operator for site in found):
            return [Site(OperatorMismatch, key, frozenset([key]), f'{operator} departs on correct inputs.')]
        failing = self._smallest_failing(key)
        if failing is None:
            return []
        if cause := exceeded_limit(graph, failing[0], values, failing[1]):
            evidence = f"The values at {operator} are beyond what fp16 holds, in ONNX Runtime's rounding too."
            nodes = frozenset([*failing[0], *graph.consumers.get(key, ())])
            return [Site(cause, key, nodes, evidence)]
        company = f'with the {plural(len(failing[0]) - 1, "node")} before it' if failing[0][1:] else 'alone'
        evidence = f'Built {company} and given correct inputs, {operator} has a relative L2 error of {failing[1]:.2g}.'
        return [Site(OperatorMismatch, key, frozenset([key]), evidence)]

    def _smallest_failing(self, key: str) -> tuple[list[str], float] | None:
        if key not in self._failing:
            self._failing[key] = smallest_failing(self._experiments, self._base, key, self._values[key])
        return self._failing[key]

    def _drop_harmless(self, cause: type[Cause]) -> None:
        """Drop the leading sites that the run passes without, so that the first one left is a faulty one."""
        sites = self._chosen[cause]

        def needed(position: int) -> bool:
            self._chosen[cause] = sites[position + 1 :]
            return not self._passes()

        if needed(len(sites) - 1):
            self._chosen[cause] = sites[0 if needed(0) else first_true(len(sites), needed) :]
