"""Ways around mmengine's assumptions about config files. Needs no torch."""

from __future__ import annotations

import io
from pathlib import Path
from typing import IO, Any

import yaml
from mmengine.config import config as mmengine_config
from mmengine.fileio.handlers import yaml_handler

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import read_text
from mmdeploy_parity.settings import require_shallow
from mmdeploy_parity.upstream.patching import replaced


def load_config(path: str | Path, role: str, **options: Any) -> mmengine_config.Config:
    """Do ``Config.fromfile``, but read the file and its bases as editors save them.

    mmengine takes only UTF-8 with no byte order mark, which is not what Notepad or a Chinese Windows writes.
    """
    try:
        # PyYAML's C loader takes the process down on a deeply nested file, where the Python one raises.
        with replaced(mmengine_config, 'open', _open_any_encoding), replaced(yaml_handler, 'Loader', yaml.Loader):
            config = mmengine_config.Config.fromfile(str(path), **options)
    except (Exception, SystemExit) as error:  # A config is code, and can raise anything.
        raise InputError(f'Cannot load the {role} {path}: {describe(error)}') from error
    require_shallow(config._cfg_dict, f'The {role} {path}')
    return config


def _open_any_encoding(file: str, mode: str = 'r', **options: Any) -> IO:
    if mode == 'r':
        return io.StringIO(read_text(Path(file)), newline=None)
    return open(file, mode, **options)
