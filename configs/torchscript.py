# A detector as TorchScript.
_base_ = ['./_base_/detection.py']

ir_config = dict(
    type='torchscript',
    save_file='end2end.pt',
    input_shape=None,
    input_names=['input'],
    output_names=['dets', 'labels'],
)
backend_config = dict(type='torchscript')
