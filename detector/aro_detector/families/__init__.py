"""The kinds of detector. Each is a folder here, with a `Family` in `FAMILIES` and a `Detector` that it builds."""

from aro_detector.families.family import Family
from aro_detector.families.hub import HubFamily
from aro_detector.families.yolo import YoloFamily

FAMILIES: list[Family] = [YoloFamily(), HubFamily()]
