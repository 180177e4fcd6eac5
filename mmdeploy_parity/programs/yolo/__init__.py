"""YOLO models from outside OpenMMLab: their output formats, and how each is recognised."""
