"""Known faults that show in the settings and the data, and are named even where they do little harm."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange

# Rounding to whole pixels changes a feed by less than this.
HARMLESS_FEED_ERROR = 0.02

_UNTESTED = 'This is a warning: no experiment has shown that it does harm on these samples.'


def as_warnings(changes: Sequence[BuildChange], accept: Collection[str]) -> Explanation:
    """Return a finding for each sign, which is never called proven, and a note for a difference with no name."""
    warnings = Explanation(unexplained=False)
    named = [change for change in changes if change.cause]
    for change in named:
        finding = change.finding('accepted' if change.id in accept else 'suspected', _UNTESTED)
        finding.in_program = change.changes_feed and not change.corrects_settings
        warnings.findings.append(finding)
    suspected = [finding.id for finding in warnings.findings if finding.status == 'suspected']
    if suspected:
        warnings.notes.append(f'Warning: {", ".join(suspected)} may do harm on other inputs. --fix repairs that.')
    if not any(change.family == 'feed' for change in named):
        warnings.notes += [f'Warning: {change.evidence}' for change in changes if not change.cause]
    return warnings
