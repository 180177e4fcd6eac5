"""``make demo-coco``: a full-size detector with COCO weights, on photographs. Downloads 167 MB once."""

from __future__ import annotations

import sys

from coco_detr import PHOTOGRAPHS, REPOSITORY, prepare
from demo import ROOT, Showcase, show

from mmdeploy_parity.errors import describe


def main() -> int:
    print(f'Preparing {REPOSITORY} as an mmdet model...', flush=True)
    try:
        files = prepare(ROOT / 'work_dirs' / 'detr_weights')
    except OSError as error:
        sys.exit(f'Cannot download or save {REPOSITORY}: {describe(error)}')
    paths = [*files, PHOTOGRAPHS[0]]
    model, images = (
        [str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path) for path in group]
        for group in (paths, PHOTOGRAPHS)
    )
    showcase = Showcase(
        'detr',
        'DETR-R50, trained on COCO, to ONNX. This should PASS.',
        ['configs/onnxruntime_dynamic.py', *model, '--test-img', *images],
        'pass',
        'the photographs, on which the two sets of boxes coincide',
    )
    return show([showcase])


if __name__ == '__main__':
    sys.exit(main())
