# An mmseg model on ONNX Runtime, for images of any size.
_base_ = ['./_base_/one_output.py']

codebase_config = dict(type='mmseg', task='Segmentation', with_argmax=True)
onnx_config = dict(
    dynamic_axes=dict(input={0: 'batch', 2: 'height', 3: 'width'}, output={0: 'batch', 2: 'height', 3: 'width'})
)
