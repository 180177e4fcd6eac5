"""Classes, label maps and keypoints as their user gets them: after all post-processing, in the original image."""
