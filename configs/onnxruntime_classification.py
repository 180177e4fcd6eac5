# An mmpretrain classifier on ONNX Runtime.
_base_ = ['./_base_/one_output.py']

codebase_config = dict(type='mmpretrain', task='Classification')
