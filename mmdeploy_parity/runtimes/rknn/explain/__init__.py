"""Why an RKNN model departs from its ONNX model. Needs neither torch nor an OpenMMLab package."""
