# YOLOX on RKNN in fp16.
_base_ = ['./rknn_int8_yolox.py']

backend_config = dict(quantization_config=dict(do_quantization=False))
