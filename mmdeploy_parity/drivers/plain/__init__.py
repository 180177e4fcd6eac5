"""A model that has no mmdeploy configs: what it takes and gives, its programs, and its ``infer.py``."""
