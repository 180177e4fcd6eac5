"""Explain an RKNN model's gap: first the call, then the number format and the operators, then quantisation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.general import CalibrationTooSmall
from mmdeploy_parity.explain.explanation import Search
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.results.explanation import Attachment, Finding
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.explain.diffuse import diffuse_error, has_untestable_calibration, in_fp16
from mmdeploy_parity.runtimes.rknn.explain.experiments import IN_FP16, NOT_RUN, BuildExperiments
from mmdeploy_parity.runtimes.rknn.explain.feed import feed_changes, output_order_change
from mmdeploy_parity.runtimes.rknn.explain.float_search import FloatSearch
from mmdeploy_parity.runtimes.rknn.explain.int8_search import enough_alone, int8_suspects, search_int8
from mmdeploy_parity.runtimes.rknn.explain.normalisation import normalisation_fault
from mmdeploy_parity.runtimes.rknn.explain.proof import change_finding, contrast_for, needed
from mmdeploy_parity.runtimes.rknn.explain.sensitive import emulated_layer_errors
from mmdeploy_parity.runtimes.rknn.explain.ties import tie_change
from mmdeploy_parity.runtimes.rknn.explain.trace import is_worth_tracing, layer_errors, trace_layers

_CALL = 'faults of the call'
_SIGNS = 'faults of the calibration data and of shared scales'
_FLOATS = 'the limits of fp16 and faulty operators'
_INT8 = 'several int8 faults at once, and the layers that int8 harms most'
_PROOF = 'the proofs'
_TRACE = 'the error by layer'


def explain_case(case: BuildCase, search: Search, python: Path | None = None) -> Sequence[Arrays] | None:
    """Find every cause of a failed case's gap, the cheap ones first, and prove each by a run.

    Args:
        python: The interpreter that has the toolkit.

    Returns:
        Each sample's outputs with only the accepted causes undone, if any of those was found.
    """
    fault = normalisation_fault(case.model, case.inputs, case.fed)
    if fault:  # The other causes are sought in a build with the right mean and std, which would distort every sign.
        case = fault.applied_to(case, search.scratch)
    with closing(BuildExperiments(case, search.scratch, python, search.progress)) as experiments:
        try:
            return _BuildSearch(experiments, search).run([fault.change] if fault else [])
        finally:
            search.explanation.notes += experiments.notes


def find_faulty_operators(case: BuildCase, search: Search, python: Path | None = None) -> None:
    """Prove the operators that are wrong in fp16. The case judges by the limits of fp16."""
    search.progress.plan('faulty operators')
    with closing(BuildExperiments(case, search.scratch, python, search.progress)) as experiments:
        _BuildSearch(experiments, search).find_faulty_operators()


class _BuildSearch:
    def __init__(self, experiments: BuildExperiments, search: Search):
        self._experiments, self._search = experiments, search
        self._floats: FloatSearch | None = None
        self.result = search.explanation

    def run(self, of_settings: list[BuildChange]) -> Sequence[Arrays] | None:
        experiments, result, progress = self._experiments, self.result, self._search.progress
        of_build = [_SIGNS, _FLOATS, _INT8] if experiments.model.build.quantises else [_FLOATS]
        progress.plan(_CALL, *of_build, _TRACE)
        call = self._call_changes(of_settings)
        for change in call:
            self._report(call, change)
        progress.plan(*of_build, _TRACE)
        changes, alternatives = self._build_changes(call)
        progress.plan(_PROOF, _TRACE)
        proven = self._prove_all(call, changes, alternatives)
        accepted = [change for change in proven if change.id in self._search.accept]
        proven = [change for change in proven if change not in alternatives]
        remainder = experiments.judge(proven)
        result.unexplained = not remainder.passes
        if result.unexplained and experiments.model.build.quantises:
            accepted = self._name_what_is_left(proven, [*call, *changes], accepted)
        if result.unexplained and proven and remainder is not NOT_RUN:
            result.notes.append(f'With these causes undone, a gap remains: {describe_gap(remainder.summary)}.')
        outputs = experiments.outputs(accepted) if accepted else None
        self._attach_reproducer()
        self._search.save()
        progress.plan(_TRACE)
        self._add_layer_errors(call, proven)
        return outputs

    @property
    def _has_faulty_operator(self) -> bool:
        return any(find_cause(finding.id).family == 'operator' for finding in self.result.findings)

    def _attach_reproducer(self) -> None:
        if self._has_faulty_operator and self._floats and (archive := self._floats.reproducer()):
            self.result.attachments.append(Attachment(title='Reproducer', path=self._search.keep(archive)))

    def _add_layer_errors(self, call: list[BuildChange], proven: list[BuildChange]) -> None:
        """Measure each layer's error once the call is right. The emulation is quicker, but has no faulty operator."""
        experiments, result = self._experiments, self.result
        if experiments.judge(call).passes or experiments.model.is_prequantised:
            return
        with experiments.attempt('The layer trace'):
            faulty = {change.tensor for change in proven}
            result.layers = [] if self._has_faulty_operator else emulated_layer_errors(experiments, call, faulty)
            if result.layers:
                return
            if result.unexplained or is_worth_tracing(experiments, call):
                result.layers = layer_errors(experiments, trace_layers(experiments, call), faulty)
            else:
                experiments.note('The error by layer was not measured, since the tensors of this model are large.')

    def find_faulty_operators(self) -> None:
        base = [IN_FP16] if self._experiments.model.build.quantises else []
        changes = [*base, *self._float_changes(base)]
        for change in changes:
            if change.family == 'operator':
                self._report(changes, change)

    def _call_changes(self, of_settings: list[BuildChange]) -> list[BuildChange]:
        experiments = self._experiments
        changes = [
            *of_settings,
            *feed_changes(experiments.model.ports, experiments.case.inputs, experiments.case.fed),
        ]
        self._suspect(changes)
        if len(experiments.graph.outputs) > 1:
            outputs = experiments.outputs(changes)
            changes += filter(None, [output_order_change(experiments.reference, outputs, experiments.graph.outputs)])
        return changes

    def _build_changes(self, call: list[BuildChange]) -> tuple[list[BuildChange], list[BuildChange]]:
        """Return the changes of the build that together come nearest to a pass, and those that would do instead."""
        experiments, progress = self._experiments, self._search.progress
        if experiments.judge(call).passes:
            return [], []
        if experiments.model.is_prequantised:
            experiments.note('The graph brings its own int8 scales, so only faults of the call were sought.')
            return [], []
        if not experiments.model.build.quantises:
            ties = self._tie_changes(call)
            return [*ties, *self._float_changes([*call, *ties])], []
        suspects = int8_suspects(experiments)
        self._suspect(suspects)
        if enough := enough_alone(experiments, call, suspects):
            return enough[:1], enough[1:]
        progress.plan(_FLOATS, _INT8, _TRACE)
        # The limits of fp16 are no faults of an int8 model, but a faulty operator is.
        operators = [change for change in self._float_changes([*call, IN_FP16]) if change.family == 'operator']
        if experiments.judge([*call, *operators]).passes:
            return operators, []
        progress.plan(_INT8, _TRACE)
        found, alternatives = search_int8(experiments, [*call, *operators], suspects)
        return [*operators, *found], alternatives

    def _tie_changes(self, base: list[BuildChange]) -> list[BuildChange]:
        with self._experiments.attempt('The search for near ties'):
            return list(filter(None, [tie_change(self._experiments, base)]))
        return []

    def _float_changes(self, base: list[BuildChange]) -> list[BuildChange]:
        if not self._experiments.judge(base).fails:
            return []
        self._floats = FloatSearch(self._experiments, base)
        if IN_FP16 not in base:
            self._suspect(self._floats.signs())
        return self._floats.run()

    def _prove_all(
        self, call: list[BuildChange], of_build: list[BuildChange], alternatives: list[BuildChange]
    ) -> list[BuildChange]:
        """Put the final findings in the place of those saved so far, and return the changes whose cause is proven."""
        experiments = self._experiments
        changes = needed(experiments, [*call, *of_build])
        named = [change for change in changes if change.cause]
        if experiments.judge(named).passes:
            changes = named
        hosted = [change for change in changes if change.host_nodes]
        trials = [(changes, change) for change in changes]
        trials += [([*call, *hosted, change], change) for change in alternatives]
        findings = [self._report(*trial) for trial in trials]
        self.result.findings = list(filter(None, findings))
        return [change for (_, change), found in zip(trials, findings) if found and found.status != 'suspected']

    def _suspect(self, changes: Sequence[BuildChange]) -> None:
        """Save the signs, which are all that the user gets if the search is stopped before their experiments."""
        for change in changes:
            if change.cause:
                self._keep(change.finding('suspected', 'No experiment has tested this yet.'))
        self._search.save()

    def _report(self, changes: Sequence[BuildChange], change: BuildChange) -> Finding | None:
        """Run a change's experiment, and save its finding."""
        contrast = contrast_for(self._experiments, changes, change)
        has_effect = contrast is not None and contrast.shows_effect
        if change.cause is None:
            if contrast and has_effect and not contrast.with_cause.passes:
                self._experiments.note(change.evidence)
            return None
        if change.cause.sign == 'weak' and not has_effect:
            return None
        rivals = self._floats.rivals(change) if self._floats else []
        finding = change_finding(change, contrast, self._search.accept, rivals)
        self._keep(finding)
        self._search.save()
        return finding

    def _keep(self, finding: Finding) -> None:
        self.result.findings = [*(other for other in self.result.findings if other.id != finding.id), finding]

    def _name_what_is_left(
        self, proven: list[BuildChange], tried: list[BuildChange], accepted: list[BuildChange]
    ) -> list[BuildChange]:
        """Account for an int8 gap that no specific cause closes, and return the changes that are accepted then."""
        experiments, result = self._experiments, self.result
        if has_untestable_calibration(experiments):
            evidence = 'There is very little calibration data. A proof takes two test samples or more.'
            where = ', '.join(experiments.model.input_names)
            self._keep(CalibrationTooSmall().finding('suspected', where, evidence=evidence))
        # A build in fp16 would also set aside the int8 faults that the user has not accepted.
        hides_others = any(change not in in_fp16(proven) for change in proven if change not in accepted)
        finding = diffuse_error(experiments, proven, tried, () if hides_others else self._search.accept)
        if finding is None:
            return accepted
        self._keep(finding)
        result.unexplained = finding.status == 'suspected'
        return in_fp16(accepted) if finding.status == 'accepted' else accepted
