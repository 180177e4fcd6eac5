"""The one pipeline: measure, conclude, explain. It imports neither torch nor an OpenMMLab package."""
