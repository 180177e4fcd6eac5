"""Ways around mmengine's assumptions about config files. Needs no torch."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import yaml
from mmengine.config import config as mmengine_config
from mmengine.fileio.handlers import yaml_handler
from mmengine.utils import import_modules_from_strings

from mmdeploy_parity.errors import InputError, describe, suggest
from mmdeploy_parity.files import read_text
from mmdeploy_parity.settings import require_shallow
from mmdeploy_parity.upstream import mmyolo_import
from mmdeploy_parity.upstream.patching import replaced

_OPTIONAL_SECTIONS = ('calib_config', 'custom_imports', 'parity_config', 'partition_config', 'use_efficientnms')


def load_config(path: str | Path, role: str, **options: Any) -> mmengine_config.Config:
    """Do ``Config.fromfile``, but read the file and its bases as editors save them.

    mmengine takes only UTF-8 with no byte order mark, which is not what Notepad or a Chinese Windows writes.
    """
    mmyolo_import.install()  # A config's custom imports may be the first to need mmyolo.
    try:
        # PyYAML's C loader takes the process down on a deeply nested file, where the Python one raises.
        with replaced(mmengine_config, 'open', _open_any_encoding), replaced(yaml_handler, 'Loader', yaml.Loader):
            config = mmengine_config.Config.fromfile(str(path), **options)
    except (Exception, SystemExit) as error:  # A config is code, and can raise anything.
        raise InputError(f'Cannot load the {role} {path}: {describe(error)}') from error
    require_shallow(config._cfg_dict, f'The {role} {path}')
    return config


def override(deploy_cfg: mmengine_config.Config, assignments: Sequence[str], *, imports: bool = True) -> None:
    """Apply ``--cfg-options`` to a deploy config. mmengine would take a misspelt section for a new one.

    Args:
        imports: Whether to import the modules of ``custom_imports``, if that is among the changes.
    """
    for assignment in assignments:
        key, equals, text = assignment.partition('=')
        section = key.partition('.')[0]
        if not (equals and key):
            raise InputError(f'--cfg-options takes KEY=VALUE with no spaces around the sign, not {assignment!r}.')
        if section not in (*deploy_cfg, *_OPTIONAL_SECTIONS):
            choices = suggest(section, {*deploy_cfg, *_OPTIONAL_SECTIONS})
            raise InputError(f'--cfg-options changes the deploy config, which has no {section!r}. {choices}')
        try:
            deploy_cfg.merge_from_dict({key: mmengine_config.DictAction._parse_iterable(text)})
            if imports and section == 'custom_imports':
                import_modules_from_strings(**deploy_cfg.custom_imports)
        except (AssertionError, AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
            raise InputError(f'--cfg-options cannot set {assignment}: {describe(error)}') from error


def _open_any_encoding(file: str, mode: str = 'r', **options: Any) -> IO:
    if mode == 'r':
        return io.StringIO(read_text(Path(file)), newline=None)
    return open(file, mode, **options)


def custom_imports(config: mmengine_config.Config) -> list[str]:
    """Return the modules that a config imports. mmengine takes one name as well as a list."""
    names = (config.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)
