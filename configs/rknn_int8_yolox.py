# YOLOX on RKNN in int8. Set input_shape to the model's test scale, as [width, height].
_base_ = ['./_base_/rknn.py']

onnx_config = dict(input_shape=[640, 640])
partition_config = dict(
    type='rknn',
    apply_marks=True,
    partition_cfg=[
        dict(
            save_file='model.onnx',
            start=['detector_forward:input'],
            end=['yolo_head:input'],
            # Scores, boxes, then objectness, for each of 3 levels.
            output_names=[f'pred_maps.{index}' for index in range(9)],
        )
    ],
)
