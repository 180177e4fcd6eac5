# RetinaNet or FSAF on RKNN in int8. Set input_shape to the model's test scale, as [width, height].
_base_ = ['./_base_/rknn.py']

onnx_config = dict(input_shape=[640, 640])
partition_config = dict(
    type='rknn',
    apply_marks=True,
    partition_cfg=[
        dict(
            save_file='model.onnx',
            start=['detector_forward:input'],
            end=['BaseDenseHead:output'],
            # Scores, then boxes, for each of 5 levels.
            output_names=[f'BaseDenseHead.{kind}.{level}' for kind in ('cls', 'loc') for level in range(5)],
        )
    ],
)
