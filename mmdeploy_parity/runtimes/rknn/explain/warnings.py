"""Known faults that show in the settings and the data, and are named even where they do little harm."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange

# Rounding to whole pixels changes a feed by less than this.
HARMLESS_FEED_ERROR = 0.02

_UNTESTED = 'This is a warning: no experiment has shown that it does harm on these samples.'


def as_warnings(remedies: Sequence[BuildChange], accept: Collection[str]) -> Explanation:
    """Return a finding for each sign, which is never called proven, and a note for a difference with no name."""
    warnings = Explanation(unexplained=False)
    named = [remedy for remedy in remedies if remedy.cause]
    for remedy in named:
        finding = remedy.finding('accepted' if remedy.id in accept else 'suspected', _UNTESTED)
        finding.in_program = remedy.changes_feed and not remedy.corrects_settings
        warnings.findings.append(finding)
    suspected = [finding.id for finding in warnings.findings if finding.status == 'suspected']
    if suspected:
        warnings.notes.append(f'Warning: {", ".join(suspected)} may do harm on other inputs. --fix repairs that.')
    if not any(remedy.family == 'feed' for remedy in named):
        warnings.notes += [f'Warning: {remedy.evidence}' for remedy in remedies if not remedy.cause]
    return warnings
