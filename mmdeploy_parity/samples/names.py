"""What samples are called, and seeded draws of them."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from mmdeploy_parity.files import readable_name


class Sample(Protocol):
    """Anything with a name that is unique within a run. Only its task knows what else it has."""

    @property
    def name(self) -> str: ...


S = TypeVar('S', bound=Sample)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each file by its path under the folder that they all share. The files need not exist."""
    texts = list(map(str, paths))
    try:
        start = len(os.path.join(os.path.commonpath(list(set(map(os.path.dirname, texts)))), ''))
    except ValueError:  # No paths, or paths on several drives.
        start = 0
    # A folder and a file in it can have their names in different encodings.
    return unique_names('/'.join(map(readable_name, text[start:].split(os.sep))) for text in texts)


def unique_names(names: Iterable[str]) -> list[str]:
    """Number the repeats. Results are kept by name, and two files can read the same in two encodings."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f'{name} ({seen[name]})')
    return unique


def seeded_subset(samples: Sequence[S], count: int, seed: int = 0) -> list[S]:
    """Draw at most ``count`` samples. A larger draw holds every smaller one, so their cached outputs still serve."""
    shuffled = sorted(samples, key=lambda sample: hashlib.sha256(f'{seed}/{sample.name}'.encode()).digest())
    drawn = {sample.name for sample in shuffled[:count]}
    return [sample for sample in samples if sample.name in drawn]
