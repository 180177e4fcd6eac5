"""Install conda-forge packages into a prefix with py-rattler. Called by ``setup_env.py``.

Usage: install_conda_packages.py RATTLER_DIR PREFIX SPEC [SPEC ...]
"""

from __future__ import annotations

import asyncio
import os
import sys


async def install(prefix: str, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(['conda-forge'], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


if __name__ == '__main__':
    sys.path.insert(0, sys.argv[1])
    asyncio.run(install(sys.argv[2], sys.argv[3:]))
    # rattler's threads can crash the interpreter's shutdown, after the work is done.
    os._exit(0)
