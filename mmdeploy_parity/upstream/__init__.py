"""Every workaround for a fault or a gap in mmdeploy and mmdet, each with its reason.

None of them changes what a model computes: they only let stock code run where it would crash.
"""
