# YOLOv3 on RKNN in int8. Set input_shape to the model's test scale, as [width, height].
_base_ = ['./_base_/rknn.py']

onnx_config = dict(input_shape=[320, 320])
partition_config = dict(
    type='rknn',
    apply_marks=True,
    partition_cfg=[
        dict(
            save_file='model.onnx',
            start=['detector_forward:input'],
            end=['yolo_head:input'],
            # One map for each of 3 levels.
            output_names=[f'pred_maps.{index}' for index in range(3)],
        )
    ],
)
