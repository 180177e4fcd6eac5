"""Run an application or the SDK for a segmentor, a pose estimator or a classifier."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.errors import MalformedOutputError, RunnerError, log_error
from mmdeploy_parity.runners.codebases.base import Codebase
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runners.program.process import ProgramProcess
from mmdeploy_parity.runtimes.programs import application, sdk
from mmdeploy_parity.runtimes.programs.called import CalledModel
from mmdeploy_parity.samples.images import ImageSample


def application_model(
    process: ProgramProcess, codebase: Codebase, first: ImageSample, shipped: ConvertedModel
) -> CalledModel:
    """Its first call shows which model it loads, and so which precision it is held to."""
    file = None
    try:
        files = process.call_for_arrays(first.path, *_box_of(codebase, first))[1]
        file = next(filter(None, files), None)
    except RunnerError as error:  # It is reported with the other images.
        log_error(error)
    loaded = application.model_with_file(shipped, file) if file else None
    gaps = application.not_checked(process.entry, file, is_known=loaded is not None)
    return CalledModel(application.RUNTIME, loaded or shipped, lambda sample: _call(process, codebase, sample), gaps)


def sdk_model(process: ProgramProcess, codebase: Codebase, folder: Path, shipped: ConvertedModel) -> CalledModel:
    return CalledModel(sdk.RUNTIME, shipped, lambda one: _call(process, codebase, one, str(folder)), [sdk.OTHER_BUILDS])


def _box_of(codebase: Codebase, sample: ImageSample) -> Sequence[Any]:
    return [codebase.boxes[sample.name]] if sample.name in codebase.boxes else []


def _call(process: ProgramProcess, codebase: Codebase, sample: ImageSample, *more: str) -> Arrays:
    result = process.call_for_arrays(sample.path, *more, *_box_of(codebase, sample))[0]
    try:
        return codebase.read_program(result, sample)
    except ValueError as error:
        raise MalformedOutputError(f'{process.entry} must return {codebase.result_form}, but {error}.') from error
