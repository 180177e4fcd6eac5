"""Create the development environment in ``.venv/`` from ``tools/environment.txt``.

Needs only a Python 3 with pip or venv. Each step leaves a stamp once it has finished, so an interrupted
set-up resumes, and a changed pin redoes its step and those after it.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable

ROOT = Path(__file__).resolve().parent.parent
PREFIX = ROOT / '.venv'
STATE = PREFIX / '.setup'
BOOTSTRAP = STATE / 'bootstrap'
PYTHON = PREFIX / 'bin' / 'python'
MMYOLO_IMPORT = ROOT / 'mmdeploy_parity' / 'upstream' / 'mmyolo_import.py'
PIP_INSTALL = ('-m', 'pip', 'install', '--quiet', '--disable-pip-version-check', '--only-binary', ':all:')


def read_pins() -> dict[str, list[str]]:
    """Return the requirements of each section of ``environment.txt``."""
    sections: dict[str, list[str]] = {}
    for line in (ROOT / 'tools' / 'environment.txt').read_text(encoding='utf-8').splitlines():
        if line.startswith('['):
            current = sections.setdefault(line.strip('[]'), [])
        elif line and not line.startswith('#'):
            current.append(line)
    return sections


def run(*command: str | Path) -> None:
    # Packages in ~/.local would otherwise count as installed.
    environment = dict(os.environ, PYTHONNOUSERSITE='1', PIP_ROOT_USER_ACTION='ignore')
    environment.pop('PYTHONPATH', None)
    subprocess.run([str(part) for part in command], check=True, env=environment)


def install_bootstrap(requirements: list[str]) -> None:
    python = Path(sys.executable)
    if importlib.util.find_spec('pip') is None:
        if importlib.util.find_spec('ensurepip') is None:
            sys.exit('This Python has neither pip nor venv. On Debian or Ubuntu: apt install python3-venv')
        run(python, '-m', 'venv', '--clear', STATE / 'pip')
        python = STATE / 'pip' / 'bin' / 'python'
    shutil.rmtree(BOOTSTRAP, ignore_errors=True)
    run(python, *PIP_INSTALL, '--target', BOOTSTRAP, *requirements)


def install_conda(specs: list[str]) -> None:
    # A half-linked prefix cannot be trusted. The downloads are cached, so starting over is quick.
    for leftover in PREFIX.iterdir():
        if leftover.is_dir() and not leftover.is_symlink():
            if leftover != STATE:
                shutil.rmtree(leftover)
        else:
            leftover.unlink()
    run(sys.executable, ROOT / 'tools' / 'install_conda_packages.py', BOOTSTRAP, PREFIX, *specs)


def install_pip(requirements: list[str]) -> None:
    run(PYTHON, *PIP_INSTALL, '--no-warn-conflicts', *requirements)


def install_pip_no_deps(requirements: list[str]) -> None:
    install_pip(['--no-deps', *requirements])
    # tifffile takes this alias of openvino-dev's for Python's own package, and would load OpenVINO at every start.
    for alias in PREFIX.glob('lib/python*/site-packages/compression'):
        shutil.rmtree(alias, ignore_errors=True)


def let_mmyolo_import(source: list[str]) -> None:
    """Have every start of this Python prepare for mmyolo, so that its own scripts run too. No package is edited."""
    folder = next(PREFIX.glob('lib/python3.*/site-packages/mmyolo')).parent
    (folder / '_mmyolo_import.py').write_text(source[0], encoding='utf-8')
    (folder / '_mmyolo_import.pth').write_text('import _mmyolo_import; _mmyolo_import.install()\n', encoding='utf-8')


def byte_compile(_: list[str]) -> None:
    # conda's pure-Python packages come without byte code, and PYTHONDONTWRITEBYTECODE would keep every start slow.
    # compileall's function, unlike its command, does not fail on the few files written for another Python.
    script = 'import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path("stdlib"), quiet=2, workers=0)'
    run(PYTHON, '-W', 'ignore', '-c', script)


def install_project(_: list[str]) -> None:
    install_pip(['--no-deps', '--no-build-isolation', '--editable', str(ROOT)])


def main() -> None:
    if (platform.system(), platform.machine()) != ('Linux', 'x86_64'):
        sys.exit('This set-up is for Linux on x86-64. docs/installation.md covers other machines.')
    if PREFIX.exists() and not STATE.exists() and any(PREFIX.iterdir()):
        sys.exit(f'{PREFIX} exists and was not made by this script. Move it away and run make again.')
    STATE.mkdir(parents=True, exist_ok=True)
    pins = read_pins()
    steps: list[tuple[str, Callable[[list[str]], None], list[str]]] = [
        ('bootstrap', install_bootstrap, pins['bootstrap']),
        ('conda-forge', install_conda, pins['conda-forge']),
        ('pip', install_pip, pins['pip']),
        ('pip-no-deps', install_pip_no_deps, pins['pip-no-deps']),
        ('mmyolo', let_mmyolo_import, [MMYOLO_IMPORT.read_text(encoding='utf-8')]),
        ('byte-code', byte_compile, []),
        ('project', install_project, [(ROOT / 'setup.py').read_text(encoding='utf-8')]),
    ]
    with open(STATE / 'lock', 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The prefix's scripts hold its absolute path, so a moved checkout starts over.
        digest = hashlib.sha256(bytes(PREFIX))
        for number, (name, install, requirements) in enumerate(steps):
            digest.update('\n'.join(requirements).encode())
            stamp = STATE / f'{name}.done'
            if stamp.exists() and stamp.read_text() == digest.hexdigest():
                continue
            for later, _, _ in steps[number:]:
                (STATE / f'{later}.done').unlink(missing_ok=True)
            print(f'Setting up .venv ({number + 1}/{len(steps)}): {name}', flush=True)
            try:
                install(requirements)
            except subprocess.CalledProcessError:
                sys.exit(f'The step "{name}" failed; its messages are above. Run make again to resume.')
            stamp.write_text(digest.hexdigest())


if __name__ == '__main__':
    main()
