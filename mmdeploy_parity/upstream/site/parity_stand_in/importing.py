"""Import hooks. A package is replaced or watched only once the user's program imports it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class StandInPackages:
    """Serves some packages from a table of their modules, so that no module of the real ones can be loaded."""

    def __init__(self, contents: Mapping[str, Mapping[str, Any]]):
        self._contents = contents

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition('.')[0] not in self._contents:
            return None
        if name not in self._contents:
            raise ImportError(f'mmdeploy-parity has no stand-in for {name}. Run the script without that import.')
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents[module.__name__])


class AfterImport:
    """Calls a function on a module as soon as that has been imported."""

    def __init__(self, watchers: Mapping[str, Callable[[Any], None]]):
        self._watchers = watchers
        # OpenCV imports a second module of its own name while it is being imported.
        self._busy: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._watchers or name in self._busy:
            return None
        self._busy.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._busy.discard(name)
        if spec and spec.loader:
            self._watch(name, spec.loader)
        return spec

    def _watch(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._busy.add(name)
            try:
                execute(module)
            finally:
                self._busy.discard(name)
            self._watchers[name](sys.modules[name])

        loader.exec_module = exec_module
