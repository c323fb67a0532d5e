"""Score predicted boxes. A box is x1, y1, x2, y2; one whose corners are not in order has no area."""

from collections.abc import Sequence
from itertools import accumulate

from scipy.optimize import linear_sum_assignment

Box = tuple[float, float, float, float]


def area(box: Box) -> float:
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])


def _shared_area(a: Box, b: Box) -> float:
    return area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))


def iou(a: Box, b: Box) -> float:
    shared = _shared_area(a, b)
    return shared / (area(a) + area(b) - shared) if shared else 0.0


def scored_boxes(
    predicted: Sequence[Box],
    truths: Sequence[Box],
    difficult: Sequence[Box],
    crowds: Sequence[Box],
    threshold: float = 0.5,
) -> list[Box]:
    """Return the predictions without those that are neither right nor wrong.

    As in Pascal VOC, such a box overlaps a difficult object most, with an IoU of `threshold` or more. As in COCO, it
    may also hit no truth and have that share of its area within a crowd.
    """

    def is_scored(box: Box) -> bool:
        best, other = (max((iou(box, each) for each in some), default=0.0) for some in (truths, difficult))
        in_a_crowd = area(box) and any(_shared_area(box, crowd) >= threshold * area(box) for crowd in crowds)
        return best >= max(other, threshold) or (other < threshold and not in_a_crowd)

    return list(filter(is_scored, predicted)) if difficult or crowds else list(predicted)


def matched_iou(predicted: Sequence[Box], truths: Sequence[Box], threshold: float = 0.0) -> float:
    """Return the summed IoU of the best one-to-one matching. A pair below the threshold counts as 0."""
    if not predicted or not truths:
        return 0.0
    table = [[value if (value := iou(box, truth)) >= threshold else 0.0 for truth in truths] for box in predicted]
    return sum(table[row][column] for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True))


def soft_f1(predicted: Sequence[Box], truths: Sequence[Box], threshold: float = 0.0) -> float:
    """Return an F1 in which each matched pair counts as its IoU. It is 1 if both lists are empty."""
    count = len(predicted) + len(truths)
    return 2 * matched_iou(predicted, truths, threshold) / count if count else 1.0


def average_precision(predicted: Sequence[Box], truths: Sequence[Box], threshold: float = 0.5) -> float:
    """Return RadVLM's AP of one sample's boxes in written order. Boxes after the hits are free, so it is no reward."""
    if not predicted or not truths:
        return 0.0
    claimed: set[int] = set()
    precisions = []
    for rank, box in enumerate(predicted, 1):
        overlaps = [iou(box, truth) for truth in truths]
        best = overlaps.index(max(overlaps))
        if overlaps[best] >= threshold and best not in claimed:
            claimed.add(best)
            precisions.append(len(claimed) / rank)
    return sum(accumulate(reversed(precisions), max)) / len(truths)


def mean_box(boxes: Sequence[Box]) -> Box:
    x1, y1, x2, y2 = (sum(side) / len(boxes) for side in zip(*boxes, strict=True))
    return x1, y1, x2, y2


def fuse(boxes: Sequence[Box], threshold: float) -> list[Box]:
    """Apply weighted box fusion with equal weights: each box in turn joins the cluster whose mean it overlaps most."""
    clusters: list[list[Box]] = []
    for box in boxes:
        overlaps = [iou(box, mean_box(cluster)) for cluster in clusters]
        if overlaps and max(overlaps) > threshold:
            clusters[overlaps.index(max(overlaps))].append(box)
        else:
            clusters.append([box])
    return [mean_box(cluster) for cluster in clusters]
