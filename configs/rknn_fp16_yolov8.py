# mmyolo's YOLOv8 on RKNN in fp16.
_base_ = ['./rknn_int8_yolov8.py']

backend_config = dict(quantization_config=dict(do_quantization=False))
