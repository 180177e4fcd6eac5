"""Makes the calls of mmdeploy's tools/deploy.py, in the same processes. It knows nothing of mmdeploy_parity."""

import multiprocessing
import sys
from pathlib import Path

from mmdeploy import apis, utils
from mmdeploy.apis.core import PIPELINE_MANAGER
from mmdeploy.apis.utils import to_backend


def main(deploy_file, model_file, checkpoint, image, work_dir):
    multiprocessing.set_start_method('spawn', force=True)
    PIPELINE_MANAGER.enable_multiprocess(True, [apis.torch2onnx])
    deploy_cfg, model_cfg = utils.load_config(deploy_file, model_file)
    apis.torch2onnx(image, work_dir, 'end2end.onnx', deploy_file, model_file, checkpoint, device='cpu')
    onnx_file, backend = f'{work_dir}/end2end.onnx', utils.get_backend(deploy_cfg)
    if backend.value == 'rknn':
        (part,) = deploy_cfg.partition_config.partition_cfg
        apis.extract_model(onnx_file, part.start, part.end, save_file=f'{work_dir}/{part.save_file}')
        onnx_file = f'{work_dir}/{part.save_file}'
        settings = utils.get_normalization(model_cfg)
        utils.get_common_config(deploy_cfg).update(mean_values=[settings['mean']], std_values=[settings['std']])
        Path(work_dir, 'dataset.txt').write_text(image)
        utils.get_quantization_config(deploy_cfg).dataset = f'{work_dir}/dataset.txt'
    to_backend(backend, [onnx_file], work_dir=work_dir, deploy_cfg=deploy_cfg, device='cpu')
    drawing = multiprocessing.Process(
        target=apis.visualize_model,
        args=(model_file, deploy_file, [checkpoint], image, 'cpu', utils.Backend.PYTORCH, f'{work_dir}/drawn.jpg'),
    )
    drawing.start()
    drawing.join()


if __name__ == '__main__':
    main(*sys.argv[1:])
