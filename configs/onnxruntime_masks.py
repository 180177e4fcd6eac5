# Instance segmentation on ONNX Runtime. The host pastes the masks into the image.
_base_ = ['./onnxruntime_dynamic.py']

onnx_config = dict(
    output_names=['dets', 'labels', 'masks'],
    dynamic_axes=dict(masks={0: 'batch', 1: 'num_dets', 2: 'height', 3: 'width'}),
)
codebase_config = dict(post_processing=dict(export_postprocess_mask=False))
