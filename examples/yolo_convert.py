"""Convert the model that yolo.py writes, as people do it: python convert.py model.onnx rk3588 [i8|fp]"""

import sys
from pathlib import Path

from rknn.api import RKNN

model, chip, kind = (*sys.argv[1:], 'i8')[:3]
rknn = RKNN()
rknn.config(mean_values=[[0, 0, 0]], std_values=[[255, 255, 255]], target_platform=chip)
if rknn.load_onnx(model=model) != 0:
    sys.exit('Loading failed.')
if rknn.build(do_quantization=kind == 'i8', dataset=str(Path(model).with_name('calibration.txt'))) != 0:
    sys.exit('Building failed.')
rknn.export_rknn(str(Path(model).with_suffix('.rknn')))
rknn.release()
