"""Print what an interpreter has installed, and how the modules named in the arguments import.

It is started by its path and needs only the standard library, so any interpreter will do, however broken its packages.
Each answer is a JSON line, so those before a crash are kept.
"""

from __future__ import annotations

import importlib
import json
import os
import platform
import sys
from importlib import metadata
from typing import Any


def _versions() -> dict[str, str]:
    versions = {'python': platform.python_version()}
    for package in metadata.distributions():
        versions.setdefault(str(package.metadata['Name']).lower().replace('_', '-'), package.version)
    return versions


def _attempt(name: str) -> dict[str, Any]:
    try:
        module = importlib.import_module(name)
        if name == 'torch':
            module.zeros(1).numpy()  # A torch built for another NumPy imports with only a warning.
    except BaseException as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition('.')[0]
        return {'absent': absent, 'error': f'{type(error).__name__}: {" ".join(str(error).split())[:300]}'}
    return {'version': getattr(sys.modules[name.partition('.')[0]], '__version__', None)}


def main() -> None:
    # The script's folder holds modules whose names could hide others.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    answers = os.fdopen(os.dup(1), 'w', buffering=1, encoding='ascii')
    os.dup2(2, 1)
    print(json.dumps(_versions()), file=answers)
    for name in sys.argv[1:]:
        print(json.dumps(_attempt(name)), file=answers)


if __name__ == '__main__':
    main()
