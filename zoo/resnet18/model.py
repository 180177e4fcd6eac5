# mmpretrain's own ResNet-18 for ImageNet. tools/imagenet_resnet.py fetches weights for it.
_base_ = ['mmpretrain::resnet/resnet18_8xb32_in1k.py']
