"""Every patch of mmdeploy, mmdet, mmengine and torch, each with its reason.

None of them changes what a model computes: they let stock code run where it would crash, or show what it hides.
"""
