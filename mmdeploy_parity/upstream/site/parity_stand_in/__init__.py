"""Stands in for Rockchip's packages in a user's process, and watches what a script reads, feeds and draws."""

from __future__ import annotations

import builtins
import ctypes
import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys

from . import link, toolkit
from .importing import AfterImport, StandInPackages

_PR_SET_PDEATHSIG = 1


def install() -> None:
    sys.meta_path.insert(0, StandInPackages(toolkit.PACKAGES))
    if os.environ.get(link.WATCHES):
        _watch()
    _run_own_sitecustomize()


def _watch() -> None:
    from . import opencv, pillow, sessions

    sys.meta_path.insert(0, AfterImport({**opencv.WATCHERS, **pillow.WATCHERS, **sessions.WATCHERS}))
    builtins.input = _press_enter
    faulthandler.enable()  # Shows where a script crashes, and where one that is aborted hangs.
    if sys.platform == 'linux' and str(os.getppid()) == os.environ[link.WATCHES]:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _press_enter(prompt: object = '') -> str:
    print(prompt)
    return ''


def _run_own_sitecustomize() -> None:
    """The interpreter may have a module of that name too, which ours hides."""
    others = [folder for folder in sys.path if folder != link.FOLDER]
    spec = importlib.machinery.PathFinder.find_spec('sitecustomize', others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
