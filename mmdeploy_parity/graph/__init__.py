"""ONNX graphs: walking, cutting and editing them. Needs neither torch nor an OpenMMLab package."""
