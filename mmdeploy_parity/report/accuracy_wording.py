"""mAP, and how much a verdict is worth, in words."""

from __future__ import annotations

from collections.abc import Mapping

from mmdeploy_parity.compare.detections import wilson_interval
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.accuracy import Accuracy
from mmdeploy_parity.results.report import StageResult

_LABELS = {'bbox': 'Box mAP', 'segm': 'Mask mAP'}
_CLASSES_NAMED = 3
# Half of the last place that is printed.
_NO_CHANGE = 5e-5


def accuracy_facts(stage: StageResult) -> list[tuple[str, str]]:
    """Return labelled lines on the strength of a pass, and on mAP where there are annotations."""
    facts = _strength(stage)
    for accuracy in stage.accuracy:
        first, last = accuracy.models[0], accuracy.models[-1]
        ladder = ', '.join(f'{scores.model} {scores.map:.4f}' for scores in accuracy.models)
        facts.append((_LABELS[accuracy.metric], f'{ladder}, on {plural(accuracy.images, "image")}'))
        facts.append(('  Drop', _describe_drop(accuracy, stage.max_map_drop)))
        sizes, classes = _drops(first.by_size, last.by_size), _drops(first.by_class, last.by_class)
        worst = sorted(classes, key=lambda name: -abs(classes[name]))[:_CLASSES_NAMED]
        for label, drops in (('  By size', sizes), ('  By class', {name: classes[name] for name in worst})):
            if any(abs(drop) >= _NO_CHANGE for drop in drops.values()):
                facts.append((label, ', '.join(f'{name} {_figure(drop)}' for name, drop in drops.items())))
    for metric in stage.metrics:
        facts.append((metric.name, ', '.join(f'{model} {value:.4g}' for model, value in metric.values.items())))
    return facts


def _strength(stage: StageResult) -> list[tuple[str, str]]:
    summary = stage.summary
    if stage.verdict != 'pass' or summary.kind != 'detections' or not summary.matched or stage.remainder:
        return []
    if summary.harm:
        loss = summary.harm.loss
        return [('Strength', f'Up to {loss.high:.1%} of the objects may be lost (95% bound)')] if loss else []
    judged = summary.matched + summary.disagreeing
    bound = 1 - wilson_interval(summary.matched, judged)[0]
    return [
        ('Strength', f'From {plural(judged, "detection")}: up to {bound:.2%} may differ on such images (95% bound)')
    ]


def _describe_drop(accuracy: Accuracy, allowed: float | None) -> str:
    text = _figure(accuracy.drop)
    if accuracy.drop_interval:
        low, high = accuracy.drop_interval
        text += f' (95% interval {_figure(low)} to {_figure(high)})'
    if allowed is not None:
        close = accuracy.drop_interval and accuracy.drop_interval[0] < allowed < accuracy.drop_interval[1]
        text += f'; {allowed:g} is allowed{", which is too close to call" if close else ""}'
    return text


def _drops(first: Mapping[str, float | None], last: Mapping[str, float | None]) -> dict[str, float]:
    pairs = ((name, before, last.get(name)) for name, before in first.items())
    return {name: before - after for name, before, after in pairs if before is not None and after is not None}


def _figure(value: float) -> str:
    return f'{value:.4f}' if abs(value) >= _NO_CHANGE else '0.0000'
