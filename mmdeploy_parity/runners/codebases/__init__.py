"""Models of mmseg, mmpose and mmpretrain, in PyTorch and in mmdeploy's wrapper. Each codebase is imported on use."""
