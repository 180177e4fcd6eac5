"""The RKNN toolkit's simulator, behind a worker process. Needs neither torch nor an OpenMMLab package."""
