"""Let mmyolo be imported beside mmcv 2.1. Needs only the standard library, as ``make env`` installs a copy of it.

mmyolo's last release asserts mmcv < 2.1.0, which came out later, and uses nothing that 2.1 changed.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_LAST_ACCEPTED = '2.0.1'


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        import mmcv

        # These read mmcv's version too, and should see the true one.
        import mmdet  # noqa: F401

        installed = mmcv.__version__
        if installed.startswith('2.1.'):
            mmcv.__version__ = _LAST_ACCEPTED
        try:
            super().exec_module(module)
        finally:
            mmcv.__version__ = installed
        vars(module)['mmcv_version'] = module.digit_version(installed)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == 'mmyolo' else None
        if spec is None or spec.origin is None:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    """Take effect on the first import of mmyolo, which a config or a registry's scope may set off."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
