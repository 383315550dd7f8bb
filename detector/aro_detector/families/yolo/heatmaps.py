"""Where a detector looks: Grad-CAM on the maps that its head sees."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aro_detector.families.yolo.models.detector import Detector
from aro_detector.families.yolo.models.head import class_scores


def grad_cam(model: Detector, images: Tensor) -> Tensor:
    """(images, height, width), with 1 at each image's hottest place."""
    with torch.no_grad():
        maps = model.mixed(model.backbone(images))
    with torch.enable_grad():
        maps = [x.requires_grad_() for x in maps]
        # A high power lets the confident sites outweigh the thousands of others.
        gradients = torch.autograd.grad(class_scores(model.head(maps)).pow(4).sum(), maps)
    heat = torch.zeros_like(images[:, :1])
    for x, gradient in zip(maps, gradients, strict=True):
        level = (gradient.sum((2, 3), keepdim=True) * x.detach()).sum(1, keepdim=True)
        heat += F.interpolate(level.relu(), images.shape[2:], mode="bilinear")
    return (heat / heat.amax((2, 3), keepdim=True).clamp(min=1e-30))[:, 0]
