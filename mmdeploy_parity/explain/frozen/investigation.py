"""Prove what a trace has frozen, alone or beside other faults of the file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import onnx

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import describe, log_error
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.frozen import ExportedInTrainMode, TracedStateConstant
from mmdeploy_parity.explain.frozen.constants import FrozenConstants, other_values
from mmdeploy_parity.explain.frozen.exports import Exports, other_exporters
from mmdeploy_parity.explain.frozen.imitation import Hypothesis, Run, Site
from mmdeploy_parity.explain.frozen.search import FrozenSearch, distance, without
from mmdeploy_parity.explain.frozen.source import line_using
from mmdeploy_parity.explain.frozen.wording import METHODS, suspicion
from mmdeploy_parity.explain.graft import Calls, Grafting, SizeFault, Suspicion, TracedModel, report_grafts
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.explain.trace.layers import Layer
from mmdeploy_parity.graph.names import node_module
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.module import Exporter
from mmdeploy_parity.models.state import Attribute, preserving
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.store.spool import Mapped, Spool

Kinds = Collection[type[Cause]]

_CALLS_IN_A_ROW = 8
_RANDOM_OPERATORS = ('Bernoulli', 'Dropout', 'Multinomial', 'Random')
_SOMETHING_ELSE = 'the part of the gap that is unexplained'
_UNREPEATABLE = (
    'The module gives other outputs each time that it is called on one sample. Look for F.dropout without '
    'training=self.training, other random numbers, or state in a global variable.'
)


@dataclass(frozen=True)
class ModuleCase:
    """A module beside its file.

    Attributes:
        arguments: Those of ``forward``, for each sample.
        converted: The file's outputs for each sample. They are empty where it does not run.
        order: The positions of the samples, with those that show the gap first.
        changed: The attributes that a call changes.
        compare: Judges the second outputs against the first, for all samples or for those at some positions.
        may_branch: Whether a repaired file may have If and Loop nodes.
    """

    exports: Exports
    arguments: Sequence[Arrays]
    converted: Sequence[Arrays]
    order: Sequence[int]
    changed: Sequence[Attribute]
    compare: Callable[..., Judgement]
    may_branch: bool


class FrozenInvestigation:
    """Has PyTorch imitate the trace first. Only for what that leaves does it look at the file's layers.

    Attributes:
        accepted: After `run`, PyTorch's outputs while it imitates the accepted causes, if any of those was found.
        cure: After `run`, a way of exporting that is rid of the branches, loops, numbers and writes that were found.
    """

    def __init__(self, case: ModuleCase):
        self._case, self._exports, self._search = case, case.exports, case.exports.search
        self._module, self._explanation = case.exports.module, self._search.explanation
        self._witness = case.arguments[case.order[0]]
        self._trials = FrozenSearch(
            self._module, case.exports.like, case.arguments, case.converted, case.order, self._search.progress
        )
        self._sites: dict[Site, None] = {}
        self._grafting: Grafting | None = None
        self._contrasts: dict[type[Cause], Contrast] = {}
        self.accepted: Sequence[Arrays] | None = None
        self.cure: Exporter | None = None

    def run(self, size_fault: Callable[[], SizeFault]) -> None:
        self._search.progress.plan('what the trace has frozen', 'the layer trace')
        if distance(self._plain(self._witness), self._plain(self._witness)):
            self._explanation.notes.append(_UNREPEATABLE)
            return
        if self._explain_random_file():
            return
        with self._search.progress.step('Imitating the trace'):
            hypothesis = {**dict.fromkeys(self._state, ()), **self._confirmed(self._trials.find(self._state))}
            whole = self._judge(hypothesis) if hypothesis else None
        if whole and whole.passes:
            self._report(self._needed(hypothesis, whole), whole)
            self._explanation.unexplained = not self._explanation.findings
        elif not self._explain_by_retracing():
            self._explain_with_grafts(hypothesis, size_fault())
        self._suspect_state()
        self._search.save()
        self._seek_cure()

    def _plain(self, arguments: Arrays) -> Arrays:
        return self._trials.run({}, arguments).outputs

    @cached_property
    def _state(self) -> list[Site]:
        """The attributes through which a call changes a later one's results."""
        changed = self._case.changed
        if not (changed and self._matters(changed)):
            return []
        alone = [attribute for attribute in changed if self._matters([attribute])]
        return [
            Site('state', one.module, line_using(self._module.get_submodule(one.module), one.name), one.name)
            for one in alone or changed
        ]

    def _matters(self, attributes: Collection[Attribute]) -> bool:
        """Whether the witness gets other results if these alone are carried over from earlier calls."""
        before = map(self._case.arguments.__getitem__, range(self._case.order[0]))
        for earlier in (before, [other_values(self._witness)] * _CALLS_IN_A_ROW):
            with preserving(self._module) as start:
                for arguments in earlier:
                    self._trials.run({}, arguments, carries_state=True)
                start.restore(but=attributes)
                later = self._plain(self._witness)
            if distance(later, self._plain(self._witness)):
                return True
        return False

    def _confirmed(self, hypothesis: Hypothesis) -> Hypothesis:
        """Drop the writes that a fresh export keeps. The file is then older than they are."""
        writes = [site for site in hypothesis if site.kind == 'write']
        if not writes:
            return hypothesis
        fresh = self._exports.runner(self._exports.traced_with(self._witness))(self._witness)
        losing, keeping = self._trials.run(dict.fromkeys(writes, ()), self._witness).outputs, self._plain(self._witness)
        is_lost = bool(fresh) and distance(losing, fresh) < distance(keeping, fresh)
        return hypothesis if is_lost else without(hypothesis, writes)

    def _explain_random_file(self) -> bool:
        """Random numbers cannot be imitated, so here an export in evaluation mode is the experiment."""
        case, exports = self._case, self._exports
        random = _random_nodes(exports.like)
        run = exports.runner(exports.like if random else None)
        only_drops = all(node.op_type == 'Dropout' for node in random)
        if only_drops and not distance(run(self._witness), run(self._witness)):
            return False
        fresh = exports.traced_with(self._witness)
        if fresh is None or _random_nodes(fresh):
            return False
        reference, evaluated = Mapped(self._plain, case.arguments), Mapped(exports.runner(fresh), case.arguments)
        method = 'The model was exported again, in evaluation mode.'
        contrast = Contrast(method, case.compare(reference, case.converted), case.compare(reference, evaluated))
        modules = dict(self._module.named_modules())
        path = node_module(random[0], modules)
        site = Site('mode', path, line_using(modules[path], 'training') if path in modules else None, 'training')
        evidence = f'The file draws random numbers in {random[0].name}, and an export in evaluation mode draws none.'
        finding = tested_finding(ExportedInTrainMode(), site.place, contrast, evidence=evidence)
        finding.can_accept = False
        self._explanation.findings.append(finding)
        self._explanation.unexplained = not contrast.without_cause.passes
        return True

    def _explain_by_retracing(self) -> bool:
        """A frozen guard lets through what the runtime computes otherwise than PyTorch, such as a mean of nothing."""
        case, exports, witness = self._case, self._exports, self._witness
        example = case.arguments[case.order[-1]]
        sites = self._trials.deciding(witness, example)
        if self._state or len({site.cause for site in sites}) != 1 or not self._is_all_decided_by(sites, example):
            return False
        like_file, own = (exports.runner(exports.traced_with(one)) for one in (example, witness))
        if any(map(distance, map(like_file, case.arguments), case.converted)):
            return False
        method = 'Ran a sample in an export that behaves as the file, and in one traced with that sample.'
        expected = [self._plain(witness)]
        wrong, right = (case.compare(expected, [run(witness)], case.order[:1]) for run in (like_file, own))
        contrast = Contrast(method, wrong, right)
        if not (contrast.without_cause.passes and contrast.shows_effect):
            return False
        kind, where, evidence = suspicion(sites)
        finding = tested_finding(kind(), where, contrast, evidence=evidence)
        finding.can_accept = False
        self._sites.update(dict.fromkeys(sites))
        self._explanation.findings.append(finding)
        self._explanation.unexplained = False
        return True

    def _is_all_decided_by(self, sites: Sequence[Site], example: Arrays) -> bool:
        """Whether each sample on which the file is wrong has the example's shapes, and other answers at these sites."""
        for arguments, converted in zip(self._case.arguments, self._case.converted):
            if distance(self._plain(arguments), converted):
                has_same_shapes = [array.shape for array in arguments] == [array.shape for array in example]
                if not (has_same_shapes and set(sites) & set(self._trials.deciding(arguments, example))):
                    return False
        return True

    def _explain_with_grafts(self, hypothesis: Hypothesis, size: SizeFault) -> None:
        """Graft the layers that depart even so. An imitation that the grafts make needless was a wrong guess."""
        case, constants = self._case, FrozenConstants(self._exports, self._trials, self._witness, self._state)

        def frozen_in(layer: Layer) -> Suspicion | None:
            sites = constants.sites_behind(layer)
            self._sites.update(dict.fromkeys(sites))
            return suspicion(sites) if sites else None

        graph, state = _without_dropout(self._exports.like), list(map(str, case.changed))
        traced = TracedModel(self._module, graph, self._calls(hypothesis), case.order, state, frozen_in)
        self._grafting = Grafting(traced, self._search, size)
        whole = self._judge(hypothesis) if hypothesis else None
        needed = self._needed(hypothesis, whole) if whole else {}
        if any(site.kind != 'state' for site in without(hypothesis, needed)):
            self._explain_with_grafts({**dict.fromkeys(self._state, ()), **needed}, size)
            return
        report_grafts(self._grafting, lambda outputs: case.compare(outputs, case.converted), self._search)
        self._report(needed, whole)
        if whole and whole.passes and needed:
            is_open = any(finding.status == 'suspected' for finding in self._explanation.findings)
            self._explanation.unexplained = is_open or bool(self._explanation.ladder)

    def _needed(self, hypothesis: Hypothesis, whole: Judgement) -> dict[Site, tuple]:
        """Return the part of a hypothesis whose causes each make a difference."""
        kinds = dict.fromkeys(site.cause for site in hypothesis)
        self._contrasts = {
            kind: Contrast(METHODS[kind], self._judge(_of(hypothesis, kinds.keys() - {kind})), whole) for kind in kinds
        }
        return _of(hypothesis, [kind for kind in kinds if self._contrasts[kind].shows_effect])

    def _report(self, hypothesis: Hypothesis, whole: Judgement | None) -> None:
        findings = self._explanation.findings
        self._sites.update(dict.fromkeys(hypothesis))
        for kind in dict.fromkeys(site.cause for site in hypothesis):
            if all(finding.id != kind.id for finding in findings):
                # The best of many guesses can narrow a gap by chance. State is no guess.
                is_sure = (whole and whole.passes) or kind is TracedStateConstant
                findings.append(self._finding(list(_of(hypothesis, [kind])), [] if is_sure else [_SOMETHING_ELSE]))
        self._imitate_accepted(hypothesis)

    def _imitate_accepted(self, hypothesis: Hypothesis) -> None:
        accepted = {finding.id for finding in self._explanation.findings if finding.status == 'accepted'}
        if accepted:
            grafts = [kind for kind in self._grafting.kinds if kind.id in accepted] if self._grafting else []
            sites = {site: answers for site, answers in hypothesis.items() if site.cause.id in accepted}
            self.accepted = self._outputs(sites, grafts)

    def _finding(self, sites: Sequence[Site], rivals: Sequence[str]) -> Finding:
        kind, where, evidence = suspicion(sites)
        contrast, accept = self._contrasts[kind], self._search.accept
        return tested_finding(kind(), where, contrast, evidence=evidence, rivals=rivals, accept=accept)

    def _suspect_state(self) -> None:
        """No file remembers, so state is worth naming even where no experiment ties the gap to it."""
        findings = self._explanation.findings
        if self._state and self._explanation.unexplained and all(one.id != TracedStateConstant.id for one in findings):
            kind, where, evidence = suspicion(self._state)
            findings.append(tested_finding(kind(), where, None, evidence=evidence))

    def _seek_cure(self) -> None:
        """Try other ways of exporting, so that a repair is offered only where one works."""
        case, exports = self._case, self._exports
        proven = {finding.id for finding in self._explanation.findings if finding.status == 'proven'}
        sites = [site for site in self._sites if site.kind in ('read', 'write') and site.cause.id in proven]
        if not sites:
            return
        self._search.progress.plan('a way of exporting that repairs it')
        reference = Spool(map(self._plain, case.arguments))
        for exporter in other_exporters(Exporter.of(exports.like), sites, may_branch=case.may_branch):
            graph = exports.traced_with(case.arguments[0], exporter)
            if graph and case.compare(reference, Mapped(exports.runner(graph), case.arguments)).passes:
                self.cure = exporter
                return

    def _judge(self, hypothesis: Hypothesis) -> Judgement:
        outputs = self._outputs(hypothesis, self._grafting.kinds if self._grafting else ())
        return self._case.compare(outputs, self._case.converted)

    def _outputs(self, hypothesis: Hypothesis, grafts: Kinds) -> Sequence[Arrays]:
        """Run all samples in turn. Unless the hypothesis freezes the state, each call hands it on to the next."""
        carries_state = bool(self._state) and not any(site.kind == 'state' for site in hypothesis)
        with preserving(self._module):
            if not (self._grafting and grafts):
                runs = (self._trials.run(hypothesis, one, carries_state=carries_state) for one in self._case.arguments)
                return Spool(run.outputs for run in runs)
            try:
                return self._grafting.imitating(grafts, self._calls(hypothesis, carries_state=carries_state))
            except Exception as error:  # On another branch, the grafts may not fit. Nothing is shown then.
                log_error(error)
                self._explanation.notes.append(f'An experiment could not run: {describe(error)}')
                return self._grafting.imitating(grafts)

    def _calls(self, hypothesis: Hypothesis, *, carries_state: bool = False) -> Calls:
        def forward(arguments: Arrays, _: Arrays) -> Arrays:
            return Run(self._module, hypothesis)(arguments, carries_state=carries_state)

        feed = partial(self._exports.feed, self._exports.like)
        return Mapped(lambda arguments: (partial(forward, arguments), feed(arguments)), self._case.arguments)


def _of(hypothesis: Hypothesis, kinds: Kinds) -> dict[Site, tuple]:
    return {site: answers for site, answers in hypothesis.items() if site.cause in kinds}


def _random_nodes(graph: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in graph.graph.node if node.op_type.startswith(_RANDOM_OPERATORS)]


def _without_dropout(graph: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime takes dropout out of a whole file, but would run it in a single layer."""
    if not _random_nodes(graph):
        return graph
    quiet = onnx.ModelProto()
    quiet.CopyFrom(graph)
    for node in quiet.graph.node:
        if node.op_type == 'Dropout':
            del node.input[1:]
    return quiet
