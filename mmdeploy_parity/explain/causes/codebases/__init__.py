"""The causes of segmentors, pose estimators and classifiers. The reference can imitate each of them."""
