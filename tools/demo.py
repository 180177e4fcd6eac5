"""``make demo``: two conversions of small detectors, one that departs from PyTorch and one that does not."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mmdeploy_parity.results.base import EXIT_CODES, Verdict

ROOT = Path(__file__).resolve().parent.parent


class Showcase(NamedTuple):
    """A conversion, and the verdict that it is known to get."""

    name: str
    introduction: str
    arguments: Sequence[str]
    verdict: Verdict
    what_to_look_at: str

    @property
    def work_dir(self) -> str:
        return f'work_dirs/{self.name}'

    @property
    def report_dir(self) -> Path:
        return ROOT / f'{self.work_dir}_parity'


SHOWCASES = (
    Showcase(
        'faster_rcnn',
        'Faster R-CNN with an HRNet backbone, to ONNX. This should FAIL: mmdeploy exports it without complaint, '
        "but the result does not give PyTorch's detections.",
        shlex.split(
            'configs/onnxruntime_dynamic.py zoo/faster_rcnn_hrnet/model.py zoo/faster_rcnn_hrnet/model.pth '
            'zoo/images/00.jpg --test-img zoo/images'
        ),
        'fail',
        "the images that differ most, with PyTorch's boxes and the ONNX model's drawn over each other",
    ),
    Showcase(
        'rtmdet',
        "RTMDet, to RKNN in int8, in the toolkit's simulator. This should PASS. A fixed input shape stretches the "
        'images; that is accepted here, so PyTorch sees them stretched too.',
        shlex.split(
            'zoo/deploy/rknn_int8_rtmdet.py zoo/rtmdet/model.py zoo/rtmdet/model.pth zoo/images/00.jpg '
            '--test-img zoo/images --quant-image-dir zoo/calibration --accept keep_ratio_dropped'
        ),
        'pass',
        'the two stages: the ONNX model is exact, so all of the small gap comes from int8',
    ),
)


def _behaves(showcase: Showcase) -> bool:
    arguments = ['tools/deploy_parity.py', *showcase.arguments, '--work-dir', showcase.work_dir]
    print(f'\n{textwrap.fill(showcase.introduction, 100)}\n\n$ python {shlex.join(arguments)}', flush=True)
    if subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode != EXIT_CODES[showcase.verdict]:
        return False
    # Python also exits with 1 when it crashes.
    file = showcase.report_dir / 'report.json'
    report = json.loads(file.read_bytes()) if file.exists() else {}
    return report.get('verdict') == showcase.verdict and not report['error']


def show(showcases: Sequence[Showcase]) -> int:
    """Run the conversions, and return 0 if each got its verdict."""
    surprises = [showcase.name for showcase in showcases if not _behaves(showcase)]
    if surprises:
        print(f'\nThis did not end as described: {", ".join(surprises)}.', file=sys.stderr)
        return 1
    print('\nEverything went as described. Open in a browser:')
    for showcase in showcases:
        print(f'  {showcase.report_dir / "report.html"}\n      for {showcase.what_to_look_at}')
    return 0


if __name__ == '__main__':
    sys.exit(show(SHOWCASES))
