"""Rewriters that put back what mmdeploy drops from a segmentor, a pose estimator or a classifier.

Importing a codebase's module registers them. Each does nothing until the deploy config switches it on::

    custom_imports = dict(imports=['mmdeploy_parity.repair.codebases.segmentation'])
    codebase_config = dict(restore=dict(slide=True))
"""

# The model_type of a deploy config whose wrapper resizes a segmentor's scores, and not its labels.
RESIZES_SCORES = 'resize_scores'
