"""Time a whole process, from its start to its end."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Cost(NamedTuple):
    seconds: float
    peak_mb: float
    last_line: str


def measure(*arguments: object, codes: tuple[int, ...] = (0,)) -> Cost:
    """Run Python with these arguments. Another exit code than ``codes`` ends the benchmark."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        printed = output.read().decode()
        if process.returncode not in codes:
            sys.exit(f'{arguments} ended with {process.returncode}:\n{printed}\n{errors.read().decode()[-3000:]}')
    return Cost(seconds, usage.ru_maxrss / 1024, printed.strip().rpartition('\n')[2])


def parity(*arguments: object, codes: tuple[int, ...] = (0, 1)) -> Cost:
    return measure('-m', 'mmdeploy_parity', *arguments, codes=codes)


def until_verdict(*arguments: object) -> float:
    """Return the seconds until a command prints its first verdict, and stop it there."""
    start, command = time.perf_counter(), [sys.executable, '-m', 'mmdeploy_parity', *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            if line.startswith(('PASS', 'FAIL')):
                process.terminate()
                return time.perf_counter() - start
    sys.exit(f'{arguments} gave no verdict.')


def baseline(name: str, *arguments: object) -> Cost:
    return measure('-m', 'benchmarks.speed.baselines', name, *arguments)


def row(job: str, measured: float, base: float | None = None, unit: str = 's') -> str:
    versus = f'{base:.4g} {unit} | {measured / base:.2f}' if base else ' | '
    return f'| {job} | {measured:.4g} {unit} | {versus} |'
