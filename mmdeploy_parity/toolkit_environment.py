"""Where ``install-rknn`` puts the RKNN toolkit's own environment."""

from __future__ import annotations

import os
from pathlib import Path

# Written last, so that an interrupted installation is never used.
FINISHED = 'installed'


def toolkit_folder() -> Path:
    data = os.environ.get('XDG_DATA_HOME') or os.path.expanduser('~/.local/share')
    return Path(os.path.abspath(data), 'mmdeploy_parity', 'rknn')


def toolkit_python() -> Path:
    return toolkit_folder() / 'bin' / 'python'


def installed_toolkit_python() -> Path | None:
    """Return that environment's interpreter, if the user has installed it."""
    return toolkit_python() if os.path.isfile(toolkit_folder() / FINISHED) else None
