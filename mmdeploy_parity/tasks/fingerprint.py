"""Digests of what a model's outputs depend on: weights, settings, code, packages and hardware."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmdeploy_parity.files import file_digest

# Their source counts wherever they are installed, since people edit them in place.
_FRAMEWORKS = frozenset({'mmdeploy_parity', 'mmcv', 'mmdeploy', 'mmdet', 'mmengine'})
_CODE_SUFFIXES = ('.py', '.so', '.pyd')
# Python runs a module as it was when imported, so a file that changes afterwards no longer describes what runs.
_first_seen: dict[str, bytes] = {}


class ChangedSourceError(Exception):
    """A source file has changed while this process was running."""


def digest_of(*parts: object) -> str:
    """Digest plain values. An object whose text holds its address just never matches again."""
    with np.printoptions(threshold=sys.maxsize, floatmode='unique'):
        return hashlib.sha256(repr(parts).encode('utf-8', 'backslashreplace')).hexdigest()


def weights_digest(model: torch.nn.Module) -> str:
    """Digest the tensors as loaded, which covers a downloaded checkpoint and the weights that a checkpoint lacks."""
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f'{name} {tensor.dtype} {list(tensor.shape)}'.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def named_files(config: Any) -> Iterator[str]:
    """Digest the files that a part of a config names, such as a list of class texts."""
    if isinstance(config, Mapping):
        config = [value for key, value in config.items() if key not in ('init_cfg', 'pretrained')]
    if isinstance(config, (list, tuple)):
        for value in config:
            yield from named_files(value)
    elif isinstance(config, (str, Path)) and os.path.isfile(config):
        yield file_digest(Path(config))


def environment(device: str) -> list[object]:
    """Describe the hardware, the interpreter and the version of every installed package."""
    packages: set[str] = set()
    for folder in (*sys.path, os.path.join(sys.prefix, 'conda-meta')):
        if _is_installed(folder) or folder.endswith('conda-meta'):
            with suppress(OSError):
                packages.update(name for name in os.listdir(folder) if name.endswith(('-info', '.egg', '.json')))
    hardware = [platform.machine(), str(torch.device(device).type), torch.__config__.show()]
    if torch.device(device).type == 'cuda':
        hardware += [torch.cuda.get_device_name(device), str(torch.backends.cudnn.version())]
    return [sys.version, torch.__version__, np.__version__, hardware, sorted(packages)]


def code_digest(modules: Iterable[str]) -> str:
    """Digest the source of the frameworks, of the packages of ``modules``, and of all the user's own code.

    The user's own code is what has been imported from outside the installed packages, and all that it may import later.
    """
    named = {name.partition('.')[0] for name in modules} - {'torch', 'builtins', 'abc', 'typing'}
    waiting, digests = [*_FRAMEWORKS, *named, *_own_packages()], {}
    while waiting:
        package = waiting.pop()
        if package in digests:
            continue
        digests[package] = digest = hashlib.sha256()
        for file in _source_files(package):
            content = Path(file).read_bytes()
            file_hash = hashlib.sha256(content).digest()
            if _first_seen.setdefault(file, file_hash) != file_hash:
                raise ChangedSourceError(file)
            digest.update(os.fsencode(os.path.basename(file)) + file_hash)
            if package not in _FRAMEWORKS and file.endswith('.py') and not _is_installed(file):
                waiting += (name for name in _imports(content) if not all(map(_is_installed, _locations(name))))
    return digest_of(sorted((package, digest.hexdigest()) for package, digest in digests.items()))


def _own_packages() -> set[str]:
    own = {name for name, module in list(sys.modules.items()) if '.' not in name and _is_own(module)}
    # Only under the hooks is the main script the user's, and able to change the model.
    return own - ({'__mp_main__'} if 'mmdeploy_parity.hooks' in sys.modules else {'__main__', '__mp_main__'})


def _is_own(module: object) -> bool:
    attributes = getattr(module, '__dict__', {})
    file = attributes.get('__file__') or next(iter(attributes.get('__path__') or ()), None)
    return isinstance(file, str) and os.path.exists(file) and not _is_installed(file)


def _is_installed(path: str) -> bool:
    if 'site-packages' in path or 'dist-packages' in path:
        return True
    # Generated modules, such as torch's templates for remote calls, are no code of the user's.
    if os.path.basename(path).startswith('_remote_module_'):
        return True
    return os.path.realpath(path).startswith(os.path.realpath(sysconfig.get_path('stdlib')))


def _locations(package: str) -> list[str]:
    attributes = getattr(sys.modules.get(package), '__dict__', None)
    found: Iterable[str | None]
    if attributes is not None:
        found = list(attributes.get('__path__') or [attributes.get('__file__')])
    else:
        spec = importlib.util.find_spec(package)
        found = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return [path for path in found if path and os.path.exists(path)]


def _source_files(package: str) -> Iterator[str]:
    # A framework's compiled operators can weigh hundreds of megabytes, and come with its version.
    suffixes = '.py' if package in _FRAMEWORKS else _CODE_SUFFIXES
    for location in _locations(package):
        if os.path.isfile(location):
            yield location
        for parent, folders, names in os.walk(location):
            folders[:] = sorted(name for name in folders if name.isidentifier() and name != '__pycache__')
            yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith(suffixes))


def _imports(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # A file that cannot be imported imports nothing.
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition('.')[0] for name in names} - {'__main__'}
