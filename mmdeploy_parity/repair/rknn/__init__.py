"""Repairs of a model for RKNN: graph edits and a search over builds. Needs neither torch nor an OpenMMLab package."""
