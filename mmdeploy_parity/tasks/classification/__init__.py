"""mmpretrain's classifiers."""
