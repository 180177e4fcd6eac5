"""Name the rewritten functions that change the result, for a gap that no known cause explains."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.errors import log_error
from mmdeploy_parity.explain.case import DetectorCase, Outputs, differs
from mmdeploy_parity.explain.ladder import Ladder
from mmdeploy_parity.models.rewritten import Rewriter


def blame_rewriters(case: DetectorCase, ladder: Ladder, expected: Outputs) -> list[str]:
    """Switch the rewriters off one at a time. Where two replace one function, the other then takes over.

    Args:
        expected: What the rewritten model would find if only the known causes were at work.
    """
    called = ladder.rewritten.called_rewriters(*ladder.prepared(ladder.samples[0]))
    # Stock rewriters have been read beside their originals, and the others have not.
    foreign = [rewriter for rewriter in called if not rewriter.is_stock]
    changing, untestable = _try_without_each(case, ladder, foreign)
    if changing:
        return list(map(str, changing))
    if foreign and not differs(case.gap(expected, _without(ladder, foreign) or ladder.rewritten_outputs)):
        return list(map(str, foreign))

    # The rewriters of torch's own functions only make them traceable.
    stock = [rewriter for rewriter in called if rewriter.is_stock and rewriter.target.startswith(('mmdet', 'mmcv'))]
    changing, structural = _try_without_each(case, ladder, stock)
    if changing:
        return list(map(str, changing))
    # These return another structure than their originals, so the model cannot run without one of them.
    return [f'possibly {rewriter}' for rewriter in untestable or structural]


def _try_without_each(case: DetectorCase, ladder: Ladder, rewriters: Sequence[Rewriter]) -> tuple[list, list]:
    """Return the rewriters without which the result changes, and those without which the model does not run."""
    changing, untestable = [], []
    for rewriter in case.progress.track(rewriters, 'Switching rewriters off in turn') if rewriters else ():
        outputs = _without(ladder, [rewriter])
        if outputs is None:
            untestable.append(rewriter)
        elif differs(case.gap(ladder.rewritten_outputs, outputs)):
            changing.append(rewriter)
    return changing, untestable


def _without(ladder: Ladder, rewriters: Sequence[Rewriter]) -> Outputs | None:
    try:
        return ladder.run_rewritten(ladder.samples, without=rewriters)
    except Exception as error:  # Without a rewriter the model may return anything, or nothing.
        log_error(error)
        return None
