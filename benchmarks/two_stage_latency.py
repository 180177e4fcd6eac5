"""What a faithful export of a full-size Faster R-CNN R50-FPN costs in ONNX Runtime.

No trained checkpoint is needed: time depends on how many proposals are scored, and not on the weights. A faithful
export scores all 1000. The stock one is given the score threshold that leaves it up to each of `KEPT`.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import mmdet
import torch
from mmengine import Config

from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.export import export_ir
from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.samples.images import ImageSample

ROOT = Path(__file__).resolve().parent.parent
MODEL = Path(mmdet.__file__).parent / '.mim' / 'configs' / 'faster_rcnn' / 'faster-rcnn_r50_fpn_1x_coco.py'
IMAGE = ImageSample(ROOT / 'zoo' / 'images' / '00.jpg', '00.jpg')
KEPT = (100, 300)
FAITHFUL = {'codebase_config.faithful': True, 'onnx_config.opset_version': 16}


def deployment(checkpoint: Path, changes: dict) -> Deployment:
    deploy_cfg = Config.fromfile(ROOT / 'zoo' / 'deploy' / 'ort_dynamic.py')
    deploy_cfg.merge_from_dict(changes)
    return Deployment.load(deploy_cfg, MODEL, checkpoint)


def main() -> None:
    import mmdeploy_parity.repair.faithful  # noqa: F401

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = folder / 'random.pth'
        torch.save({}, checkpoint)
        stock = deployment(checkpoint, {})
        torch.manual_seed(0)
        model = stock.task.build_pytorch_model(None)
        torch.save(model.state_dict(), checkpoint)
        data = DeployedDetector(stock, Pipelines()).preprocess(IMAGE)
        with torch.no_grad():
            # The stock export's single NMS over all levels can only keep fewer than these.
            scores = model.rpn_head.predict(model.extract_feat(data['inputs']), data['data_samples'])[0].scores
        variants = [{'codebase_config.post_processing.score_threshold': float(scores[kept])} for kept in KEPT]
        files = [
            export_ir(deployment(checkpoint, changes), IMAGE.path, folder / str(number))[0]
            for number, changes in enumerate([*variants, FAITHFUL])
        ]
        *stock_times, faithful_time = latency_ms([(OnnxEngine(file), [data['inputs'].numpy()]) for file in files])
    print(f'Input {list(data["inputs"].shape)}, {len(scores)} proposals in mmdet')
    for kept, stock_time in zip(KEPT, stock_times):
        print(f'Faithful over stock, where stock keeps up to {kept} proposals: {faithful_time / stock_time:.2f}')


if __name__ == '__main__':
    main()
