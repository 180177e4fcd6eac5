"""Check a task and a runtime that the user describes in Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.conclude import without_outputs
from mmdeploy_parity.check.pipeline import check_model
from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.runtimes.own import OwnModel, Runtime
from mmdeploy_parity.settings import ParitySettings, Tolerance, parse_settings
from mmdeploy_parity.tasks.own import NamedSample, OwnTask, Task


def check_task(
    task: Task,
    runtime: Runtime,
    samples: Iterable[Any],
    *,
    tolerance: Mapping[str, Any] | None = None,
    report_dir: str | Path = 'parity',
) -> Report:
    """Compare a runtime's results with a task's reference, print the summary, and write the report.

    Args:
        samples: Whatever the task's methods take.
        tolerance: The fields that replace the defaults of the runtime's precision.

    Returns:
        The content of ``report.json``. A model that differs raises nothing: read ``verdict``.

    Raises:
        InputError: If an argument cannot be used.
    """
    for value, kind in ((task, Task), (runtime, Runtime)):
        if not isinstance(value, kind):
            raise InputError(f'Give an instance of a subclass of mmdeploy_parity.api.{kind.__name__}, not {value!r}.')
    named = [NamedSample(f'sample {number}', sample) for number, sample in enumerate(samples)]
    if not named:
        raise InputError('There are no samples to compare on.')
    own_task, model = OwnTask(task), OwnModel(runtime)
    overrides = parse_settings(Tolerance, tolerance or {}, 'tolerance')
    comparator = own_task.comparator(model, overrides)
    if unused := comparator.unused_limits(overrides):
        raise InputError(f'tolerance: {comparator.describe_unused(unused)}')
    with open_run(Path(report_dir)) as run:
        run.expect([model.made_by])
        blank = model.blank_result(type(task).__name__, model.made_by)
        try:
            result = check_model(Checker(own_task, named, run, ParitySettings()), model, blank, comparator)[0]
        except RunnerError as error:
            result = without_outputs(blank, run.explain_error(error), crashed=True)
        run.finish(result)
    run.print_summary()
    return run.report
