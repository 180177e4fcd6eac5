"""One stage, for any task and any runtime: measure, give the verdict, and only then seek the causes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Generic

from mmdeploy_parity.check.causes import CauseSearch, awaited_causes, with_remedies
from mmdeploy_parity.check.checker import PYTORCH, REFERENCE, Checker
from mmdeploy_parity.check.conclude import conclude
from mmdeploy_parity.check.control import input_limits, samples_differ
from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Probing, Task
from mmdeploy_parity.compare.comparator import Comparator, Criteria, Judgement, P
from mmdeploy_parity.compare.loss import summarise_harm
from mmdeploy_parity.explain.explanation import Explanation, joined
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.accuracy import ACCEPTING
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.store.folder import WORST_SAMPLES, save_thumbnail

NO_SAMPLE_LEFT = 'The repair was fitted to the only sample, so agreement proves nothing. Give more samples.'
SEARCH_UNFINISHED = 'The search for causes has not finished.'

_ONNX_REFERENCE = 'the ONNX model'
_UNPROBED = Limit(verdict='inconclusive', reason='The run was stopped before its probes. Run the check again.')


def check_model(
    checker: Checker[P], model: ConvertedModel, stage: StageResult, comparator: Comparator[P]
) -> tuple[StageResult, Evidence[P]]:
    """Return a stage's result and what it rests on. The verdict is in the run's report as soon as it is known.

    Args:
        stage: The blank result, which says what the stage is.
    """
    check = _StageCheck(checker, model, stage, comparator)
    return check.run(), check.evidence


class _StageCheck(Generic[P]):
    """Gathers what is known about a model. Each time that has grown, `conclude` makes a new result of it."""

    def __init__(self, checker: Checker[P], model: ConvertedModel, stage: StageResult, comparator: Comparator[P]):
        self._checker, self._run, self._task = checker, checker.run, checker.task
        self._model, self._comparator = model, comparator
        comparator.criteria = _with_settings(comparator.criteria, checker)
        self._stage = stage.model_copy(deep=True, update=comparator.stage_fields())
        self._stage.scope = self._task.scope
        self._stage.reference = _reference_name(self._task, model) or stage.reference
        self._run.terminal.verbose |= checker.settings.verbose
        self._limits: list[Limit] = []
        self._probing: Probing | None = None
        self._search: CauseSearch | None = None
        self._remarks = Explanation(unexplained=False)
        self._awaited = awaited_causes(checker.settings)
        self._stage.causes_sought = checker.settings.explain or bool(self._awaited)

        self._run.report.provenance.versions.update(model.versions())
        converted, failures = checker.measure(stage.after, model, comparator)
        self._failure = None
        if failures:
            count = f'{len(failures)} of {len(checker.samples)} {comparator.sample_noun}s'
            self._failure = Limit(verdict='fail', reason=f'No result for {count}. {failures[0].message}')
        everything = Evidence(
            self._task, comparator, checker.samples, checker.predictions(REFERENCE, comparator), converted
        )
        self.evidence = self._leave_out_what_it_has_seen(everything)
        self._limit_by_skips()
        comparator.criteria = replace(comparator.criteria, samples_differ=samples_differ(self.evidence))
        self._limits += model.limits(self.evidence)
        self._settle_ties()
        self._judgement = self._judge(self.evidence.reference, converted.predictions)
        if not self._judgement.passes or checker.settings.accept:
            self._measure_what_ships()

    def run(self) -> StageResult:
        checker, comparator = self._checker, self._comparator
        files = checker.store(REFERENCE, comparator), checker.store(self._stage.after, comparator)
        self._stage.outputs = checker.store_pair(*files)
        if self._gap_fails:
            self._publish()
        self._compare_with_sources()
        self._limits += input_limits(self.evidence)
        self._probe()
        self._score_against_labels()
        if self._judgement.is_undecided and checker.settings.explain:
            self._seek_hidden_faults()
        if self._has_gap and (checker.settings.explain or self._awaited) and not self._search:
            self._seek_causes()
        else:
            self._publish()
        with self._run.guarding('A closer look at the model', self._stage.notes):
            self._remarks = self._model.remarks(self.evidence, self._judgement, self._explanation().findings)
        return self._conclude()

    @property
    def _gap_fails(self) -> bool:
        """Whether there are samples on which the two models differ, and so something to explain."""
        return self._judgement.fails or bool(self._failure) or bool(self._probing and self._probing.failed)

    @property
    def _has_gap(self) -> bool:
        """Whether a figure is over its limit. That has causes even where it does not settle the verdict."""
        return self._gap_fails or self._judgement.leans_to_fail or self._judgement.is_undecided

    def _measure_what_ships(self) -> None:
        evidence, reference = self.evidence, self.evidence.reference
        if self._task.imitated():
            reference = self._checker.predictions(PYTORCH, self._comparator)
        converted = evidence.converted.predictions
        self._stage.as_shipped = summarise_harm(self._comparator, evidence.names, reference, converted)

    def _leave_out_what_it_has_seen(self, everything: Evidence[P]) -> Evidence[P]:
        """A model can fit the samples that calibrated or repaired it, and those alone."""
        samples, noun = everything.samples, self._comparator.sample_noun
        fitted = set(self._checker.fitted)
        # A repair must pass on all samples, though only the others are evidence.
        if fitted and everything.judge(everything.reference, everything.converted.predictions).fails:
            return everything
        seen = fitted | self._model.calibrated_on(self._task, samples)
        unseen = [sample for sample in samples if sample.name not in seen]
        if not unseen:
            calibrated = f'Every test {noun} also calibrated the model, so agreement proves nothing. Test on others.'
            self._limits.append(Limit(verdict='inconclusive', reason=NO_SAMPLE_LEFT if fitted else calibrated))
            return everything
        self._stage.left_out = [sample.name for sample in samples if sample.name in seen]
        if self._stage.left_out:
            why = 'the repair was fitted to them' if fitted else 'the model was calibrated on them'
            self._stage.notes.append(f'Left out, since {why}: {plural(len(self._stage.left_out), noun)}.')
        return replace(everything, samples=unseen)

    def _limit_by_skips(self) -> None:
        skipped, used = len(self._checker.skipped), len(self._checker.samples)
        if skipped > used:
            count = f'{skipped} of {skipped + used} {self._comparator.sample_noun}s'
            reason = f'{count} had to be skipped, so the others do not speak for the set. Mend or remove them.'
            self._limits.append(Limit(verdict='inconclusive', reason=reason))

    def _settle_ties(self) -> None:
        settled, notes = self._task.settle_ties(self.evidence)
        self._checker.predictions(REFERENCE, self._comparator).update(settled)
        self._stage.notes += notes

    def _judge(self, reference: Mapping[str, P], converted: Mapping[str, P]) -> Judgement:
        judgement = self._comparator.judge(self.evidence.names, reference, converted)
        by_name = {sample.name: sample for sample in self.evidence.samples}
        self._show([by_name[name] for name in judgement.ranked[-WORST_SAMPLES:]], reference, converted)
        return judgement

    def _show(self, samples: Sequence[Any], reference: Mapping[str, P], converted: Mapping[str, P]) -> None:
        """Put the samples into the report with their pictures, the last one first."""
        self._stage.worst_samples = []
        for sample in reversed(samples):
            shown, pixels = (
                SampleResult(name=sample.name, width=0, height=0, thumbnail='', boxes=[]),
                self._task.picture(sample),
            )
            if pixels is not None:
                shown.height, shown.width = pixels.shape[:2]
                shown.thumbnail = save_thumbnail(self._run.files, sample.name, pixels)
            drawn = self._comparator.draw(shown, reference[sample.name], converted[sample.name])
            self._stage.worst_samples += [drawn] if drawn else []

    def _compare_with_sources(self) -> None:
        model = self._model.source
        while model:
            side = self._checker.measure_source(model, self._comparator)
            if side and model is self._model.source:
                self.evidence = replace(self.evidence, source=side)
            if side and model.is_onnx_export and side.predictions is not self.evidence.reference:
                self._stage.versus_onnx = self.evidence.judge(
                    side.predictions, self.evidence.converted.predictions
                ).summary
            model = model.source

    def _probe(self) -> None:
        judgement = replace(self._judgement, verdict='fail') if self._failure else self._judgement
        self._probing = self._task.probe(self.evidence, judgement)
        self._stage.probes = self._probing.probes
        if failed := self._probing.failed:
            self._show(failed.samples, failed.reference, failed.converted)

    def _score_against_labels(self) -> None:
        if not self._task.has_labels:
            return
        evidence, model, stage = self.evidence, self._model, self._stage
        first = 'ONNX' if stage.reference == _ONNX_REFERENCE else 'PyTorch'
        predictions: dict[str, Mapping[str, P]] = {first: self._checker.predictions(PYTORCH, self._comparator)}
        if self._task.imitated():
            predictions[ACCEPTING] = evidence.reference
        if evidence.source and evidence.source.model.is_onnx_export:
            predictions['ONNX'] = evidence.source.predictions
        name = 'ONNX' if model.is_onnx_export else f'{model.runtime} {model.precision}'
        predictions[name] = evidence.converted.predictions
        self._checker.store(PYTORCH, self._comparator)
        metric = self._task.metric_name
        with (
            self._run.guarding(f'The computation of {metric}', stage.notes),
            self._run.terminal.step(f'Computing {metric}'),
        ):
            stage.accuracy = self._task.accuracy(predictions, evidence.samples)
            stage.metrics = self._task.own_metrics(predictions, evidence.samples)
            if not (stage.accuracy or stage.metrics):
                stage.notes.append(
                    f"There is no {metric}: the annotations of these images hold no object of the model's classes."
                )

    def _seek_causes(self) -> None:
        if self._judgement.is_undecided:
            self.evidence = replace(self.evidence, comparator=_without_doubt(self._comparator))
        evidence, failed = self.evidence, self._probing and self._probing.failed
        if failed:
            evidence = replace(
                evidence,
                samples=[*evidence.samples, *failed.samples],
                reference=_both(evidence.reference, failed.reference),
                converted=replace(
                    evidence.converted, predictions=_both(evidence.converted.predictions, failed.converted)
                ),
            )
        self._search = CauseSearch(self._checker, evidence, lambda: self._publish(SEARCH_UNFINISHED))
        self._publish(SEARCH_UNFINISHED)
        self._search.run()
        explanation = self._search.explanation
        if explanation.accepted_reference or explanation.accepted_converted:
            reference = explanation.accepted_reference or evidence.reference
            self._accept(reference, explanation.accepted_converted or evidence.converted.predictions)
        self._publish()

    def _seek_hidden_faults(self) -> None:
        self._publish()
        search = CauseSearch(self._checker, self.evidence, lambda: None)
        search.seek_hidden_faults()
        for finding in search.explanation.findings:
            if finding.status == 'proven':
                self._search = search
                reason = f'Part of the error is no rounding: the operator at {finding.where} is wrong.'
                self._limits.append(Limit(verdict='fail', reason=reason))

    def _accept(self, reference: Mapping[str, P], converted: Mapping[str, P]) -> None:
        """Base the verdict on predictions in which the accepted causes are accounted for."""
        checker, comparator, name = self._checker, self._comparator, self._stage.after
        if not all(sample in reference and sample in converted for sample in self.evidence.names):
            return
        shipped_samples = self._stage.worst_samples
        self._judgement = self._judge(reference, converted)
        if self._judgement.passes:  # What is left to look at is what the accepted causes do.
            self._stage.worst_samples = shipped_samples
        files = []
        for suffix, predictions in (('accepted_reference', reference), ('accepted', converted)):
            judged = comparator.new_predictions()
            for sample in self.evidence.names:
                judged[sample] = predictions[sample]
            files.append(checker.store(f'{name}_{suffix}', comparator, judged))
        self._stage.outputs = checker.store_pair(*files)
        if self._probing and (failed := self._probing.failed):
            derived = [sample.name for sample in failed.samples]
            if not comparator.judge(derived, reference, converted).fails:
                self._probing.failed = None

    def _explanation(self) -> Explanation:
        probing = self._probing or Probing()
        searched = self._search.explanation if self._search else Explanation(unexplained=self._gap_fails)
        imitated = Explanation(self._task.imitated(), unexplained=False)
        probed = Explanation(probing.findings, notes=probing.notes, unexplained=False)
        probed = with_remedies(probed, self._task.why_no_repair)
        return joined([imitated, searched, probed, self._remarks])

    def _conclude(self, *notes: str) -> StageResult:
        probing, limits = self._probing, list(self._limits)
        if probing is None:
            limits.append(_UNPROBED)
        else:
            limits += [probing.failed.limit] if probing.failed else []
            limits += probing.limits
            limits += [] if self._judgement.passes else probing.if_judged_again
        explanation = self._explanation()
        explanation.notes += notes
        self._stage.not_checked = self._not_checked()
        awaited = [] if self._search and self._search.finished else self._awaited
        return conclude(self._stage, self._judgement, limits, explanation, failure=self._failure, awaited=awaited)

    def _publish(self, *notes: str) -> None:
        is_open = bool(self._awaited) and self._has_gap and not (self._search and self._search.finished)
        self._run.publish(self._conclude(*notes), announce=not is_open)

    def _not_checked(self) -> list[str]:
        skipped = self._checker.skipped
        sentences = []
        if skipped:
            named = ', '.join(skipped[:3]) + (', ...' if skipped[3:] else '')
            sentences.append(f'{plural(len(skipped), self._comparator.sample_noun)} that had to be skipped: {named}.')
        sentences += self._model.not_checked()
        sentences += self._task.not_checked(self.evidence)
        return sentences + (self._probing.not_checked if self._probing else [])


def _with_settings(criteria: Criteria, checker: Checker) -> Criteria:
    tolerance, allowed = criteria.tolerance, checker.settings.max_accepted_loss
    if allowed is not None:
        tolerance = tolerance.model_copy(update={'max_accepted_loss': allowed})
    return replace(criteria, tolerance=tolerance, class_names=checker.run.report.class_names)


def _without_doubt(comparator: Comparator[P]) -> Comparator[P]:
    """Return a comparator by which any error over the limit fails, so that an experiment has a gap to close."""
    strict = copy(comparator)
    tolerance = comparator.criteria.tolerance.model_copy(update={'undecided_factor': 1.0})
    strict.criteria = replace(comparator.criteria, tolerance=tolerance)
    return strict


def _reference_name(task: Task, model: ConvertedModel | None) -> str | None:
    while model:
        if task.is_reference(model):
            return _ONNX_REFERENCE
        model = model.source
    return 'PyTorch' if task.has_own_pipeline or task.module_paths else None


def _both(first: Mapping[str, P], second: Mapping[str, P]) -> Mapping[str, P]:
    return ChainMap(first, second)  # type: ignore[arg-type]
