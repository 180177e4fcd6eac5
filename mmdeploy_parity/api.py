"""The Python calls, for any PyTorch module or any task and runtime. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.drivers.module import OWN_EXPORT, ModuleCheck
from mmdeploy_parity.drivers.module_samples import ModuleSamples, picture_sources, stand_in_for_pictures
from mmdeploy_parity.drivers.own import check_task
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
from mmdeploy_parity.drivers.repair.module import ModuleConversion
from mmdeploy_parity.drivers.repair.settings import written_names
from mmdeploy_parity.drivers.simulate import Board
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import check_ids
from mmdeploy_parity.files import absolute, require_file
from mmdeploy_parity.models.module import evaluating
from mmdeploy_parity.models.state import preserving
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.runtimes.own import Runtime
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers
from mmdeploy_parity.settings import ParitySettings, parse_settings
from mmdeploy_parity.tasks.module_stream import ModuleStream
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
    model_input: Mapping[str, Any] | None = None,
    anchors: Any = None,
    nms_iou: float | None = None,
    score_threshold: float = 0.3,
    app: str | None = None,
    results: str | Path | None = None,
    image_root: str | Path | None = None,
    max_map_drop: float | None = None,
) -> Report:
    """Compare a module with its ONNX export and its RKNN build, print the summary, and write the report.

    Args:
        module: It runs in evaluation mode, on the samples in turn, and is left as it was.
        samples: For each sample, the arguments of ``forward``: a tensor or an array, a tuple of them, or a dict by
            input name. Or else paths: of images, of their folder, or of a COCO file.
        rknn: The toolkit's settings, as a file or as a mapping of the same form. Without them only ONNX is checked.
        onnx_file: Your own export. By default the module is exported at the first sample's shapes.
        fed: For each sample, what your application passes to ``inference``, or without ``rknn`` to ONNX Runtime.
            By default the right feed is derived.
        task: What the outputs mean: detection, classification, segmentation, keypoints, text or embedding.
        decode: ``function(outputs, image_shape)``, or ``'FILE.py:FUNCTION'``, which turns them into the task's result.
            For detection also the name of a built-in decoder. By default a YOLO's outputs are recognised.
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
        model_input: Keys of ``model_input``, which override those in ``rknn``. To export from images, state ``size``.
        anchors: Those of YOLOv5's split heads, as numbers or as a file of them.
        nms_iou: The IoU of a built-in decoder's NMS. By default 0.45.
        score_threshold: The lowest score of a detection that the verdict covers.
        app: ``'FILE.py:FUNCTION'``, your own function from an image's path to its detections, which is judged too.
        results: A COCO results file, which is judged too.
        image_root: Where the paths in a COCO file start.
        max_map_drop: The most that mAP may fall, from 0 to 1.

    Returns:
        The content of ``report.json``. A model that differs raises nothing: read ``verdict``.

    Raises:
        InputError: If an argument cannot be used.
        ParityError: If the export fails with no repair to follow, or ONNX Runtime cannot run it.
    """
    require_recent('torch')
    _refuse_conflicts(module, rknn, has_board=bool(bundle or recorded), fixes_blindly=fix and not explain)
    given: dict[str, Any] = dict(accept=accept if isinstance(accept, str) else list(accept), explain=explain)
    given.update(explain_seconds=explain_seconds, rknn_python=rknn_python, max_accepted_loss=max_accepted_loss)
    given.update(verbose=verbose, score_threshold=score_threshold, app=app, results=results)
    settings = parse_settings(
        ParitySettings, dict(given, image_root=image_root, max_map_drop=max_map_drop), 'check_module'
    )
    check_ids(settings.accept, detectors=False)
    file = require_file(onnx_file, 'ONNX model') if onnx_file else None
    board = Board(absolute(bundle) if bundle else None, absolute(recorded) if recorded else None)
    options, pictures = PlainOptions(task, decode, model_input or {}, anchors, nms_iou), picture_sources(samples)
    if pictures:
        samples = stand_in_for_pictures(file, ModelInput().overridden(options.model_input).size)
    budget = Budget(fix_builds, fix_seconds) if fix else None
    reads = _paths_among(file, rknn, recorded, results, *pictures, (app or '').rpartition(':')[0])
    with (
        open_run(Path(report_dir), reads=reads) as run,
        reusing_workers(),
        preserving(module, weights=True),
        evaluating(module),
    ):
        arguments = ModuleSamples(module, samples, fed, file)
        check = ModuleCheck(ModuleStream(module), arguments, pictures, file, rknn, board, settings, options)
        if budget:
            repairing = Repairing(run, run.folder.path, budget, written_names((file or Path(OWN_EXPORT)).name))
            repairing.repair(ModuleConversion(check, run))
        else:
            mention_earlier_repair(run, run.folder.path)
            check.check(run)
    run.print_summary()
    return run.report


def _refuse_conflicts(module: object, rknn: object, *, has_board: bool, fixes_blindly: bool) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f'module must be a torch.nn.Module, not {type(module).__name__}.')
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise InputError('The module has lazy layers with no weights yet. Load its checkpoint, or call it once.')
    if not rknn and (rknn is not None or has_board):
        raise InputError("Give the toolkit's settings as rknn, such as dict(config=dict(target_platform='rk3588')).")
    if fixes_blindly:
        raise InputError('fix=True repairs the causes that it finds, so it cannot go with explain=False.')


def _paths_among(*arguments: object) -> list[str | Path]:
    return [path for path in arguments if path and isinstance(path, (str, Path))]
