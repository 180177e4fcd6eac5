"""Check a model that is already converted."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mmdeploy_parity.cli.configs import add_config_arguments, choose_report_dir, open_job, repairing
from mmdeploy_parity.cli.launcher import launch
from mmdeploy_parity.files import absolute, require_file

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        '--model',
        required=True,
        nargs='+',
        action='extend',
        metavar='FILE',
        help="the converted files, or the SDK's folder. A .rknn file needs the ONNX file that it was made from too",
    )


def run(options: argparse.Namespace) -> int:
    first = absolute(options.model[0])
    model_dir = first if first.is_dir() else first.parent

    def work(run: Run) -> None:
        run.mention_fallback(model_dir)
        named = [file for path in options.model for file in _in_sdk_folder(absolute(path)) or [path]]
        files = list(dict.fromkeys(map(_require_model, named)))
        job = open_job(options, run)

        from mmdeploy_parity.drivers.check import check

        with repairing(options, job, run.folder.path):
            check(job, files)

    return launch(options, lambda: choose_report_dir(options, model_dir), work)


def _require_model(path: str | Path) -> Path:
    """A Core ML package is a folder."""
    model = absolute(path)
    return model if model.suffix == '.mlpackage' and model.is_dir() else require_file(path, 'model file')


def _in_sdk_folder(path: Path) -> list[Path]:
    from mmdeploy_parity.programs.sdk.sdk_files import model_files

    return model_files(path)
