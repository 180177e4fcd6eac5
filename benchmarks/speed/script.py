"""Time ``run`` against the same script on the plain simulator.

python -m benchmarks.speed.script SPLIT_YOLOV8.onnx CALIBRATION.txt FOLDER
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from benchmarks.speed.process import measure, parity, row

SCRIPT = Path(__file__).with_name('yolov8_script.py')


def main(*files: str) -> None:
    command = [SCRIPT, *(Path(file).absolute() for file in files)]
    with tempfile.TemporaryDirectory() as report_dir:
        plain, checked = measure(*command), parity('run', '--report-dir', report_dir, '--', *command, codes=(0,))
    print(row('`run` on a YOLOv8 script', checked.seconds, plain.seconds))


if __name__ == '__main__':
    main(*sys.argv[1:])
