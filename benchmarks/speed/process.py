"""Time a whole process, from its start to its end."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[2]
# Where this variable is set, seconds are those of the processor: user and system, with all child processes.
CPU_TIME = 'MMDEPLOY_PARITY_BENCHMARK_CPU_TIME'
_POLL_SECONDS = 0.25


class Cost(NamedTuple):
    """``peak_mb`` is that of the largest process, and ``total_mb`` that of all processes together."""

    seconds: float
    peak_mb: float
    total_mb: float
    last_line: str


def _watch_memory(pid: int, totals: list[int]) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running():
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(one.memory_info().rss for one in (parent, *parent.children(recursive=True))))
            time.sleep(_POLL_SECONDS)


def measure(*arguments: object, codes: tuple[int, ...] = (0,)) -> Cost:
    """Run Python with these arguments. Another exit code than ``codes`` ends the benchmark."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start, totals = time.perf_counter(), [0]
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=output, stderr=errors)
        threading.Thread(target=_watch_memory, args=(process.pid, totals), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        printed = output.read().decode()
        if process.returncode not in codes:
            sys.exit(f'{arguments} ended with {process.returncode}:\n{printed}\n{errors.read().decode()[-3000:]}')
    if CPU_TIME in os.environ:
        seconds = usage.ru_utime + usage.ru_stime
    return Cost(seconds, usage.ru_maxrss / 1024, max(totals) / 2**20, printed.strip().rpartition('\n')[2])


def parity(*arguments: object, codes: tuple[int, ...] = (0, 1)) -> Cost:
    return measure('-m', 'mmdeploy_parity', *arguments, codes=codes)


def until_verdict(*arguments: object) -> float:
    """Return the seconds until a command prints its first verdict, and stop it there."""
    start, command = time.perf_counter(), [sys.executable, '-m', 'mmdeploy_parity', *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            if line.startswith(('PASS', 'FAIL')):
                parent = psutil.Process(process.pid)
                cpu_seconds = sum(sum(one.cpu_times()[:4]) for one in (parent, *parent.children(recursive=True)))
                process.terminate()
                return cpu_seconds if CPU_TIME in os.environ else time.perf_counter() - start
    sys.exit(f'{arguments} gave no verdict.')


def baseline(name: str, *arguments: object) -> Cost:
    return measure('-m', 'benchmarks.speed.baselines', name, *arguments)


def row(job: str, measured: float, base: float | None = None, unit: str = 's') -> str:
    versus = f'{base:.4g} {unit} | {measured / base:.2f}' if base else ' | '
    return f'| {job} | {measured:.4g} {unit} | {versus} |'
