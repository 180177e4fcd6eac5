# mmyolo's YOLOv5 on RKNN in fp16.
_base_ = ['./rknn_int8_yolov5.py']

backend_config = dict(quantization_config=dict(do_quantization=False))
