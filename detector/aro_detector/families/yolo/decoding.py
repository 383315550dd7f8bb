"""From the head's outputs to detections: boxes relative to anchors, then NMS."""

import torch
from torch import Tensor, nn

from aro_detector.families.detector import Candidates, Decoder, DecodingValues
from aro_detector.families.yolo.models.head import OBJECTNESS, class_scores, decode_boxes, site_table
from aro_detector.families.yolo.nms import VOTER_SHARE, diou_nms, sparse_diou_nms, voted_boxes
from aro_detector.scoring.limits import ORDINARY


class SuppressingDecoder(Decoder):
    """Selects detections by DIoU-NMS, and moves each by `vote` towards the boxes that it suppressed."""

    def least_share(self, values: DecodingValues) -> float:
        return VOTER_SHARE if values.get("vote") else 1.0

    def select(
        self, candidates: Candidates, values: DecodingValues, most: int, one_class: bool, fixed_shape: bool
    ) -> Candidates:
        boxes, scores, labels, _ = candidates
        groups = torch.zeros_like(labels) if one_class else labels
        if scores.is_cpu and scores.shape[1] > ORDINARY.candidates:
            survivors = sparse_diou_nms(boxes, scores, groups, float(values["nms_iou"]), most)
        else:
            survivors = diou_nms(boxes, scores, groups, values["nms_iou"], most, stop_early=not fixed_shape)
        chosen = candidates.at(survivors.kept, survivors.scores)
        moved = voted_boxes(boxes, scores, survivors) - chosen.boxes
        return chosen._replace(boxes=chosen.boxes + values.get("vote", 0.0) * moved)


class AnchorDecoder(SuppressingDecoder):
    """Decodes each site's box from its anchor."""

    def __init__(self, anchors: Tensor, height: int, width: int) -> None:
        super().__init__()
        self.sites = nn.Buffer(site_table(anchors, height, width).T)

    def scores(self, outputs: Tensor) -> Tensor:
        return class_scores(outputs)

    def boxes(self, outputs: Tensor, places: Tensor | None = None) -> Tensor:
        logits = outputs[..., :OBJECTNESS].permute(2, 0, 1)
        if places is None:
            return decode_boxes(logits, self.sites[:, None])
        return decode_boxes(logits.gather(2, places.expand(OBJECTNESS, -1, -1)), self.sites[:, places])
