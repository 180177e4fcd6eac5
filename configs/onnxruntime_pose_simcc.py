# A top-down mmpose model with a SimCC head, such as RTMPose, on ONNX Runtime.
_base_ = ['./onnxruntime_pose.py']

onnx_config = dict(output_names=['simcc_x', 'simcc_y'])
