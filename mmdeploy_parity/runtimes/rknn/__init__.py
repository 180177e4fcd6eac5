"""Rockchip's RKNN, in the toolkit's simulator. Only `backend` needs torch or an OpenMMLab package."""
