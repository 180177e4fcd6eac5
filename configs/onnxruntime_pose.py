# A top-down mmpose model with heatmaps on ONNX Runtime.
_base_ = ['./_base_/one_output.py']

codebase_config = dict(type='mmpose', task='PoseDetection')
