"""The oldest versions of other packages with which this one works."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata

from packaging.version import InvalidVersion, Version

from mmdeploy_parity.errors import InputError

OLDEST = {'torch': '1.12', 'mmengine': '0.8', 'mmcv': '2.0', 'mmdet': '3.1', 'mmdeploy': '1.3'}


def too_old(versions: Mapping[str, str]) -> dict[str, str]:
    """Return a sentence for each package that is older than it may be."""
    sentences = {}
    for package, oldest in OLDEST.items():
        with suppress(KeyError, InvalidVersion):
            if Version(versions[package]).release < Version(oldest).release:
                sentences[package] = f'{package} is {versions[package]}, and mmdeploy_parity needs {oldest} or later.'
    return sentences


def require_recent(*packages: str) -> None:
    """Refuse before the import, which would fail with a traceback."""
    installed = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            installed[package] = metadata.version(package)
    if sentences := too_old(installed):
        raise InputError(' '.join(sentences.values()))
