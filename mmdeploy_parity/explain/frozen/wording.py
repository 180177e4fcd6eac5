"""What is said about a frozen site."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes import frozen as causes
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.frozen.imitation import ROOT, Site
from mmdeploy_parity.explain.graft import Suspicion
from mmdeploy_parity.models.state import Attribute
from mmdeploy_parity.report.text import plural

METHODS: dict[type[Cause], str] = {
    causes.ExportedInTrainMode: 'PyTorch ran these modules in train mode.',
    causes.TracedStateConstant: 'PyTorch started every call from the same state.',
    causes.TracedBranch: 'PyTorch took the same side on every sample.',
    causes.TracedLoop: 'PyTorch ran the loop equally often on every sample.',
    causes.TracedValueConstant: 'PyTorch used the same value on every sample.',
    causes.InplaceWriteLost: 'PyTorch wrote into a copy, which no other tensor shares.',
}
_MOST_SITES = 3


def suspicion(sites: Sequence[Site]) -> Suspicion:
    """Describe sites of one cause. Many modules can share a line, and it is said once."""
    by_line = {(site.line, site.name): site for site in reversed(sites)}
    distinct = [site for site in sites if site in by_line.values()]
    sentences = [_sentence(site) for site in distinct[:_MOST_SITES]]
    if others := len(sites) - len(sentences):
        sentences.append(f'The same holds in {plural(others, "more place")}.')
    return Suspicion(sites[0].cause, sites[0].place, ' '.join(sentences))


def _sentence(site: Site) -> str:
    at = f' at {site.line}' if site.line else ''
    if site.kind == 'mode':
        return f'In the file, {site.module or ROOT} is in train mode{at}.'
    if site.kind == 'state':
        return f"A call changes {Attribute(site.module, site.name)}{at}, and that changes a later call's results."
    if site.kind == 'write':
        return f'The write{at} changes a tensor that shares its memory. A fresh export loses that too.'
    if site.cause is causes.TracedValueConstant:
        return f"The value that is read{at} depends on the input, and the file has the example's."
    what = "loop's length" if site.cause is causes.TracedLoop else 'condition'
    return f'The {what}{at} depends on the input, and the file does on every input what it did on the example.'
