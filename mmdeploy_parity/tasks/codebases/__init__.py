"""Segmentation, pose and classification with mmdeploy configs, and what is said of a codebase that has no task."""
