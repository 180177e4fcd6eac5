"""What a trace may have frozen, although the samples agree. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import torch

from mmdeploy_parity.check.interfaces import Evidence, Probing
from mmdeploy_parity.errors import log_error
from mmdeploy_parity.explain.frozen.imitation import Run
from mmdeploy_parity.tasks.module_sizes import probe_on
from mmdeploy_parity.tasks.module_stream import ModuleStream
from mmdeploy_parity.tasks.tensors import TensorSample

_FURTHER_CALLS = 3
_MOST_NAMED = 3


def probe_state(evidence: Evidence, stream: ModuleStream, probing: Probing) -> None:
    """Go on calling a module that changes its attributes. A file has no memory, and can be right only at first."""
    if not stream.keeps_changing:
        return
    numbered = enumerate(islice(cycle(evidence.samples), _FURTHER_CALLS), len(evidence.samples) + 1)
    again = [replace(one, name=f'{one.name} in call {number}', inputs=partial(one.inputs)) for number, one in numbered]
    stream.include(again)
    found = probe_on(evidence, again, 'further calls') or Probing()
    if stream.keeps_changing or found.failed:
        probing.probes += found.probes
        probing.failed = found.failed
    if stream.keeps_changing and not found.failed:
        named = ', '.join(map(str, stream.changed[:_MOST_NAMED]))
        probing.not_checked.append(f'A longer run of calls: each changes {named}, and the file cannot remember that.')


def one_sided_reads(module: torch.nn.Module, samples: Sequence[TensorSample]) -> list[str]:
    """Name the lines at which Python reads the data. Whatever agrees on these samples, a trace has frozen them."""
    run = Run(module, {})
    try:
        run(samples[0].inputs())
    except Exception as error:  # A compiled module, for one, cannot be watched.
        log_error(error)
    sites = {site.line: site for site in run.sites if site.kind == 'read' and site.role != 'assertion'}
    if not sites:
        return []
    lines = ', '.join(line.short for line in list(sites)[:_MOST_NAMED] if line)
    return [f'Inputs that decide otherwise at {lines}: Python reads the data there, which a trace freezes.']
