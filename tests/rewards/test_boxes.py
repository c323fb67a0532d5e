import random

import pytest
import torch
from ensemble_boxes import weighted_boxes_fusion
from torchvision.ops import box_iou

from rewards.boxes import average_precision, fuse, iou, soft_f1

LEFT, RIGHT, FAR = (0, 0, 2, 2), (2, 0, 4, 2), (8, 8, 9, 9)


def boxes(seed, count):
    rng = random.Random(seed)
    corners = [(rng.uniform(0, 0.6), rng.uniform(0, 0.6)) for _ in range(count)]
    return [(x, y, x + rng.uniform(0.05, 0.4), y + rng.uniform(0.05, 0.4)) for x, y in corners]


def test_iou_is_torchvisions():
    some = boxes(0, 40)
    expected = box_iou(*[torch.tensor(some)] * 2)
    torch.testing.assert_close(torch.tensor([[iou(a, b) for b in some] for a in some]), expected)
    assert iou((2, 2, 0, 0), LEFT) == 0


@pytest.mark.parametrize("seed", range(10))
def test_fusion_is_that_of_ensemble_boxes(seed):
    some = boxes(seed, 12)
    # All but equal, and falling, so that the library takes the boxes in their order.
    scores = [1 - 1e-6 * place for place in range(12)]
    expected, _, _ = weighted_boxes_fusion([some], [scores], [[0] * 12], iou_thr=0.1)
    found = fuse(some, 0.1)
    assert len(found) < 12
    assert sorted(found) == [pytest.approx(box, abs=1e-4) for box in sorted(expected.tolist())]


@pytest.mark.parametrize(
    ("predicted", "truths", "threshold", "expected"),
    [
        ([RIGHT, LEFT], [LEFT, RIGHT], 0, 1),
        ([LEFT], [LEFT, RIGHT], 0, 2 / 3),
        ([LEFT, LEFT, LEFT], [LEFT], 0, 1 / 2),
        ([(1, 0, 3, 2)], [LEFT], 0, 1 / 3),
        ([(1, 0, 3, 2)], [LEFT], 0.5, 0),
        ([(0, 0, 4, 2)], [LEFT], 0.5, 1 / 2),
        # A greedy matching would give LEFT to the first, at 2/3, and leave nothing for the second.
        ([(0, 0, 3, 2), (0, 0, 1, 2)], [LEFT, RIGHT], 0, (1 / 4 + 1 / 2) / 2),
        ([], [], 0, 1),
        ([LEFT], [], 0, 0),
        ([], [LEFT], 0, 0),
    ],
)
def test_soft_f1_matches_one_to_one(predicted, truths, threshold, expected):
    assert soft_f1(predicted, truths, threshold) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicted", "truths", "expected"),
    [
        ([LEFT, RIGHT, FAR, FAR], [LEFT, RIGHT], 1),
        ([FAR, LEFT], [LEFT], 1 / 2),
        ([FAR, LEFT, RIGHT], [LEFT, RIGHT], 2 / 3),
        ([LEFT, LEFT, RIGHT], [LEFT, RIGHT], (1 + 2 / 3) / 2),
        ([LEFT], [LEFT, RIGHT], 1 / 2),
        ([], [], 0),
    ],
)
def test_average_precision_follows_the_written_order(predicted, truths, expected):
    assert average_precision(predicted, truths) == pytest.approx(expected)
