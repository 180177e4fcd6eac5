"""What holds a stage's verdict down, whatever its outputs and its tolerance say."""

from __future__ import annotations

from mmdeploy_parity.results.base import worst_verdict
from mmdeploy_parity.results.report import Limit, StageResult

_NAMES = {'bbox': 'box', 'segm': 'mask'}


def hold_down(stage: StageResult) -> None:
    """Lower the verdict to that of the stage's limits and of its gate on mAP."""
    for limit in (*stage.limits, *_gate(stage)):
        if worst_verdict([stage.verdict, limit.verdict]) != stage.verdict:
            stage.verdict, stage.reason = limit.verdict, limit.reason
            stage.unexplained = limit.verdict == 'fail' and all(cause.status != 'proven' for cause in stage.causes)


def _gate(stage: StageResult) -> list[Limit]:
    allowed = stage.max_map_drop
    if allowed is None:
        return []
    if not stage.accuracy:
        return [Limit(verdict='inconclusive', reason='A limit is set on the drop in mAP, but there is no mAP.')]
    return [
        Limit(verdict='fail', reason=f'The {_NAMES[row.metric]} mAP drops by {row.drop:.4f}; {allowed:g} is allowed.')
        for row in stage.accuracy
        if row.drop > allowed
    ]
