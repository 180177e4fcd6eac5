"""The Python calls, for any PyTorch module or any task and runtime. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.drivers.module import OWN_EXPORT, ModuleCheck
from mmdeploy_parity.drivers.module_samples import ModuleSamples
from mmdeploy_parity.drivers.own import check_task
from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
from mmdeploy_parity.drivers.repair.module import ModuleConversion
from mmdeploy_parity.drivers.repair.settings import written_names
from mmdeploy_parity.drivers.simulate import Board
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import check_ids
from mmdeploy_parity.files import absolute, require_file
from mmdeploy_parity.models.module import evaluating
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.runtimes.own import Runtime
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers
from mmdeploy_parity.settings import ParitySettings, parse_settings
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.own import Task
from mmdeploy_parity.versions import require_recent

__all__ = ['Runtime', 'Task', 'check_module', 'check_task']


def check_module(
    module: torch.nn.Module,
    samples: Iterable[Any],
    *,
    rknn: str | Path | Mapping[str, Any] | None = None,
    onnx_file: str | Path | None = None,
    fed: Iterable[Any] | None = None,
    task: str | None = None,
    decode: str | Callable[..., Any] | None = None,
    report_dir: str | Path = 'parity',
    accept: Iterable[str] = (),
    explain: bool = True,
    explain_seconds: float | None = None,
    fix: bool = False,
    fix_builds: int = 20,
    fix_seconds: float = 1800,
    bundle: str | Path | None = None,
    recorded: str | Path | None = None,
    rknn_python: str | Path | None = None,
    max_accepted_loss: float | None = None,
    verbose: bool = False,
) -> Report:
    """Compare a module with its ONNX export and its RKNN build, print the summary, and write the report.

    Args:
        module: It runs in evaluation mode, and is left as it was.
        samples: For each sample, the arguments of ``forward``: a tensor or an array, a tuple of them, or a dict by
            input name.
        rknn: The toolkit's settings, as a file or as a mapping of the same form. Without them only ONNX is checked.
        onnx_file: Your own export. By default the module is exported at the first sample's shapes.
        fed: For each sample, what your application passes to ``inference``, or without ``rknn`` to ONNX Runtime.
            By default the right feed is derived.
        task: What the outputs mean: detection, classification, segmentation, keypoints, text or embedding.
        decode: ``function(outputs, image_shape)``, or ``'FILE.py:FUNCTION'``, which turns them into the task's result.
        accept: The ids of causes that you can live with.
        explain: Whether to seek the causes of a failure.
        explain_seconds: The time after which that search stops. By default 300, unless the result depends on it.
        fix: Whether to repair the proven causes, into ``fixed/`` under ``report_dir``.
        fix_builds: The most builds that the repair may start.
        fix_seconds: The time after which it starts none.
        bundle: A folder in which to write what it takes to run the check on a board.
        recorded: The folder with the outputs that a board recorded.
        rknn_python: An interpreter that has rknn-toolkit2.
        max_accepted_loss: The share of the results that the accepted causes may harm. By default 0.5.
        verbose: Whether to print each step, and every figure of the report.

    Returns:
        The content of ``report.json``. A model that differs raises nothing: read ``verdict``.

    Raises:
        InputError: If an argument cannot be used.
        ParityError: If the export fails, or ONNX Runtime cannot run it.
    """
    require_recent('torch')
    if not isinstance(module, torch.nn.Module):
        raise InputError(f'module must be a torch.nn.Module, not {type(module).__name__}.')
    if not rknn and (rknn is not None or bundle or recorded):
        raise InputError("Give the toolkit's settings as rknn, such as dict(config=dict(target_platform='rk3588')).")
    if fix and not explain:
        raise InputError('fix=True repairs the causes that it finds, so it cannot go with explain=False.')
    accepted = accept if isinstance(accept, str) else list(accept)
    options: dict[str, Any] = dict(
        accept=accepted, explain=explain, explain_seconds=explain_seconds, rknn_python=rknn_python
    )
    options.update(max_accepted_loss=max_accepted_loss, verbose=verbose)
    settings = parse_settings(ParitySettings, options, 'check_module')
    check_ids(settings.accept, detectors=False)
    file = require_file(onnx_file, 'ONNX model') if onnx_file else None
    board = Board(absolute(bundle) if bundle else None, absolute(recorded) if recorded else None)
    meaning = Meaning(task, decode)
    budget = Budget(fix_builds, fix_seconds) if fix else None
    reads = [path for path in (file, rknn, recorded) if isinstance(path, (str, Path))]
    with open_run(Path(report_dir), reads=reads) as run, reusing_workers(), evaluating(module):
        check = ModuleCheck(module, ModuleSamples(module, samples, fed, file), file, rknn, board, settings, meaning)
        if budget:
            repairing = Repairing(run, run.folder.path, budget, written_names((file or Path(OWN_EXPORT)).name))
            repairing.repair(ModuleConversion(check, check.check(run)))
        else:
            mention_earlier_repair(run, run.folder.path)
            check.check(run)
    run.print_summary()
    return run.report
