# SSD300 or SSDLite on RKNN in fp16.
_base_ = ['./rknn_int8_ssd.py']

backend_config = dict(quantization_config=dict(do_quantization=False))
