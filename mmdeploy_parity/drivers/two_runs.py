"""Compare the converted models of two stored runs with one another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mmdeploy_parity.check.conclude import conclude, without_outputs
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import Comparator
from mmdeploy_parity.compare.kinds import comparator_of
from mmdeploy_parity.drivers.rejudge import Changes, judge_stored, shipped_file, take_over
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.accuracy import Accuracy
from mmdeploy_parity.results.report import Limit, StageResult, StoredOutputs
from mmdeploy_parity.store.arrays import save_arrays
from mmdeploy_parity.store.samples import StoredSample
from mmdeploy_parity.store.stored_run import StoredRun

_PRECISIONS = ('fp32', 'fp16', 'int8')
# The runtimes of what ships around a model. They all follow the same step as the model itself.
_SHIPPED = ('application', 'results', 'mmdeploy-sdk', 'recorded')
# With fewer images in common, a run that was made on a part of another's images says too little.
_FEW_IMAGES = 5
# What a stage of the comparison takes from the second run's stage.
_KEPT_FIELDS = {
    *('type', 'after', 'runtime', 'precision', 'rebuilt', 'model_files'),
    *('score_threshold', 'selection_rules', 'not_checked'),
}


def compare_runs(first: StoredRun, second: StoredRun, changes: Changes, run: Run) -> None:
    """Judge each stage of ``second`` against the first run's stage that is most like it."""
    take_over(second, changes, run)
    run.depend_on('first stored run', first.folder / 'report.json')
    kind = _kind_of_results(second)
    if _kind_of_results(first) != kind:
        raise InputError(f'The run in {first.folder} holds no {kind}, as the other does. Give two runs of one task.')
    if other_weights := _other_weights(first, second):
        run.notice(other_weights)
    baselines = [stage for stage in first.report.stages if _may_hold(stage, kind)]
    stages = []
    for number, stage in enumerate(second.report.stages):
        if changes.after in (None, stage.after) and _may_hold(stage, kind):
            baseline = _counterpart(stage, baselines)
            stages.append(_compare(first, baseline, second, stage, changes, run, number))
    run.report.stages = stages


def _counterpart(stage: StageResult, baselines: Sequence[StageResult]) -> StageResult:
    """Return the stage of the same program. Failing that, a model's: after the same step, or else the last."""

    def likeness(other: StageResult) -> tuple[bool, ...]:
        is_same_runtime = other.runtime == stage.runtime
        is_same_program = is_same_runtime and stage.runtime in _SHIPPED
        return is_same_program, other.runtime not in _SHIPPED, other.after == stage.after

    return max(reversed(baselines), key=likeness)


def _other_weights(first: StoredRun, second: StoredRun) -> str:
    """Say so if the two runs converted different checkpoints."""
    ours, theirs = _digests(first, 'checkpoint'), _digests(second, 'checkpoint')
    if not ours or not theirs or ours == theirs:
        return ''
    return 'The two runs have different checkpoints, so a gap may come from training and not from the conversion.'


def _kind_of_results(stored: StoredRun) -> str:
    for stage in stored.report.stages:
        if stage.outputs and comparator_of(stage).packs_all:
            if not _digests(stored, 'deploy config') and not (stored.folder / stage.outputs.samples).is_file():
                raise InputError(
                    f'The run in {stored.folder} does not record which images it saw, so it cannot be paired with '
                    'another. Only runs of deploy and check do. Judge each run by itself.'
                )
            return stage.summary.kind
    raise InputError(f'The run in {stored.folder} holds no detections or other results. Tensors cannot be compared.')


def _may_hold(stage: StageResult, kind: str) -> bool:
    """A stage that has crashed does not say which kind it would have had."""
    return stage.summary.kind == kind or (stage.summary.kind == 'detections' and not stage.outputs)


def _identity(name: str, sample: StoredSample, stage: StageResult) -> tuple[str, str]:
    """An image's objects are told apart by the number that ends their names."""
    is_object = stage.summary.kind == 'keypoints' and '#' in name
    return sample.sha256, name.rpartition('#')[2] if is_object else ''


def _compare(
    first: StoredRun,
    baseline: StageResult,
    second: StoredRun,
    old: StageResult,
    changes: Changes,
    run: Run,
    number: int,
) -> StageResult:
    coarser = max(old, baseline, key=lambda stage: _PRECISIONS.index(stage.precision))
    stage = StageResult(**old.model_dump(include=_KEPT_FIELDS), verdict='inconclusive', tolerance=coarser.tolerance)
    stage.baseline, stage.scope = str(first.folder), _other_weights(first, second)
    if not baseline.outputs or not old.outputs:
        lacking, which = (baseline, 'first') if old.outputs else (old, 'second')
        reason = f'The {which} run has no outputs after {lacking.after}. {lacking.reason}'
        return without_outputs(stage, reason, crashed=bool(lacking.error))
    changes.apply(stage)
    stage.summary = old.summary
    comparator = comparator_of(stage)
    converted = second.predictions(shipped_file(old), comparator)
    twins = _twins(first, baseline, second, old)
    reference = _as_reference(first, baseline, {name: twins[name] for name in converted if name in twins}, comparator)
    if not reference:
        raise InputError('The two runs have no image in common. Run both on the same images.')
    same_images = len(reference) == old.summary.samples == baseline.summary.samples
    if same_images and _digests(first, 'annotations') == _digests(second, 'annotations'):
        stage.accuracy = _accuracy(baseline, old)
    stage.outputs = StoredOutputs(reference=f'run/first_{number}.npz', converted=f'run/second_{number}.npz')
    shared = {name: converted[name] for name in reference}
    for name, predictions in ((stage.outputs.reference, reference), (stage.outputs.converted, shared)):
        with run.files.writing(name) as partial:
            save_arrays(partial, comparator.pack(predictions))
    second.copy(stage.outputs.samples, run.files)
    judgement = judge_stored(stage, reference, shared, stored=second, run=run)
    stage.not_checked = [
        'Whether either model agrees with PyTorch: the first run is the reference.',
        *stage.not_checked,
    ]
    stage.notes.append(f'The reference is the {baseline.runtime} {baseline.precision} model of {first.folder}.')
    if not same_images:
        stage.notes.append(
            f'The runs have other images too. Only those in both are judged: {plural(len(shared), "image")}.'
        )
    return conclude(stage, judgement, [*old.limits, *_limit_by_overlap(len(shared), baseline, old)])


def _twins(first: StoredRun, baseline: StageResult, second: StoredRun, stage: StageResult) -> dict[str, str]:
    """Map the second run's sample names to the first's. Images are known by content, since their names can differ."""
    theirs = {identity: name for name, identity in _identities(first, baseline).items()}
    return {name: theirs[identity] for name, identity in _identities(second, stage).items() if identity in theirs}


def _identities(stored: StoredRun, stage: StageResult) -> dict[str, tuple[str, str]]:
    """Return the identity of each sample that took part in a stage's verdict."""
    assert stage.outputs
    samples, left_out = stored.samples(stage.outputs.samples), set(stage.left_out)
    return {name: _identity(name, sample, stage) for name, sample in samples.items() if name not in left_out}


def _as_reference(first: StoredRun, baseline: StageResult, twins: Mapping[str, str], comparator: Comparator) -> dict:
    """Return the results of the first run's converted model, under the second run's names."""
    assert baseline.outputs
    before = first.predictions(shipped_file(baseline), comparator)
    pytorch = first.predictions(baseline.outputs.reference, comparator)
    reference = {name: before[twin] for name, twin in twins.items() if twin in before}
    if comparator.kind != 'detections':
        return reference
    # An export with NMS inside does not show what it suppressed. PyTorch's candidates tell a tie from a fault.
    return {
        name: replace(found, suppressed=found.suppressed or pytorch[twins[name]].suppressed)
        for name, found in reference.items()
        if twins[name] in pytorch
    }


def _limit_by_overlap(shared: int, first: StageResult, second: StageResult) -> list[Limit]:
    """The images that two runs share must speak for one of them at least."""
    smaller, larger = sorted([first.summary.samples, second.summary.samples])
    is_few = shared < _FEW_IMAGES and 2 * shared <= larger
    if 2 * shared >= smaller and not is_few:
        return []
    reason = (
        f'The two runs share only {shared} of their {first.summary.samples} and {second.summary.samples} images. '
        'Run both on the same images.'
    )
    return [Limit(verdict='inconclusive', reason=reason)]


def _digests(stored: StoredRun, role: str) -> set[str]:
    return {file.sha256 for file in stored.report.provenance.files if file.role == role}


def _accuracy(baseline: StageResult, stage: StageResult) -> list[Accuracy]:
    results = []
    for before in baseline.accuracy:
        for after in stage.accuracy:
            if (before.metric, before.images) == (after.metric, after.images):
                sides = zip(('first run', 'second run'), (before, after))
                models = [side.models[-1].model_copy(update={'model': name}) for name, side in sides]
                results.append(
                    Accuracy(
                        metric=after.metric, images=after.images, models=models, drop=models[0].map - models[1].map
                    )
                )
    return results
