# mmyolo's YOLOv8 on RKNN in int8. Set input_shape to the model's test scale, as [width, height].
# It also serves mmyolo's YOLOv6 and RTMDet, whose outputs have the same form.
_base_ = ['./rknn_int8_yolov5.py']

# Class logits, then distances to the four edges, for each of 3 levels.
onnx_config = dict(output_names=[f'{kind}.{index}' for kind in ('cls', 'box') for index in range(3)])
