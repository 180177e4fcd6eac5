"""Write the script that makes a build with the toolkit alone."""

from __future__ import annotations

import os
import pprint
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits

NAME = 'convert.py'


def convert_script(build: RknnBuild, edits: PlanEdits, folder: Path, dataset: Path | None) -> str:
    """Return the script for a folder. It finds the ONNX file and the calibration list from there."""

    def relative(file: Path) -> str:
        return Path(os.path.relpath(file, folder)).as_posix()

    # It writes Python, in which the filter makes a literal of every value.
    environment = Environment(
        loader=PackageLoader(__package__, '.'), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters['literal'] = lambda value: pprint.pformat(value, width=110, sort_dicts=False)
    return environment.get_template('convert.py.jinja').render(
        build=build,
        edits=edits,
        onnx_file=relative(build.onnx_file),
        dataset=dataset and relative(dataset),
        batch_size=build.build.get('rknn_batch_size'),
    )
