"""torchvision's operators, and its detectors with their post-processing."""

import pytest
import torch
from support import BASE_TIER, CPU, GPU, assert_matches, check, randomize, save
from torchvision import ops
from torchvision.models import detection

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC


def boxes_in(side, count, largest=30):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) * largest], 1)


def regions(count):
    """Some reach outside the picture, and some are smaller than a pixel."""
    return torch.cat([torch.randint(2, (count, 1)), boxes_in(70, count, 40) - 8], 1)


def test_suppression():
    def kept(boxes, scores):
        return ops.nms(boxes, scores, 0.25)

    path = save(kept, (boxes_in(50, 40), torch.rand(40)), dynamic_shapes=({0: DYNAMIC},) * 2)
    # In a chain, each box decides the next. Whole numbers put overlaps right at the threshold.
    chain = torch.arange(700.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 2])
    calls = [(boxes_in(50, 33).round(), torch.ones(33)), (boxes_in(200, 1500), torch.rand(1500))]
    for options in (GPU, BASE_TIER, CPU):
        model = pumice.load(path, **options)
        for inputs in [*calls, (chain, -torch.arange(700.0))]:
            assert_matches(model(*inputs), kept(*inputs))


def test_batched_suppression_of_the_boxes_above_a_score():
    def kept(boxes, scores, classes):
        good = scores > 0.5
        return ops.batched_nms(boxes[good], scores[good], classes[good], 0.3)

    inputs = boxes_in(60, 300), torch.rand(300), torch.randint(4, (300,))
    model = pumice.compile(kept, inputs, **GPU)
    for scores in (inputs[1], inputs[1] / 2, inputs[1] + 1):
        assert_matches(model(inputs[0], scores, inputs[2]), kept(inputs[0], scores, inputs[2]))


POOLS = {
    "align": lambda x, r: (
        ops.roi_align(x, r, 7, 0.25, 2),
        ops.roi_align(x, r, (2, 3), 0.25, aligned=True),
    ),
    "pool": lambda x, r: ops.roi_pool(x, r, (3, 4), 0.25),
    "by_position": lambda x, r: (ops.ps_roi_align(x, r, 2, 0.25), ops.ps_roi_pool(x, r, 2, 0.25)),
}


@pytest.mark.parametrize("name", POOLS)
def test_regions(name):
    x = torch.randn(2, 8, 16, 13)
    path = save(POOLS[name], (x, regions(5)), dynamic_shapes=(None, {0: DYNAMIC}))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for boxes in (regions(5), regions(41)):
            assert_matches(model(x, boxes), POOLS[name](x, boxes))
        with pytest.raises(pumice.Error, match="out of range"):
            model(x, regions(5) + 2)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_a_region_reads_only_its_own_pixels(options):
    def pooled(x, boxes):
        return ops.roi_align(x, boxes, 2), ops.roi_pool(x, boxes, 2)

    x, boxes = torch.randn(1, 3, 12, 9), torch.tensor([[0, 3, 3, 5, 5], [0, -900, 2, 700, 800.0]])
    model = pumice.load(save(pooled, (x, boxes)), **options)
    assert_matches(model(x, boxes), pooled(x, boxes))
    assert model.plan().to_dict()["summary"]["partitions"] <= 1
    expected = [y[0] for y in pooled(x, boxes)]
    x[0, 0, 0] = torch.nan
    for boxes[1, 1:4] in (1e30, -1e30, torch.inf, torch.nan):
        assert_matches([y[0] for y in model(x, boxes)], expected)


@pytest.mark.parametrize("is_modulated", [False, True])
def test_deformable_convolution(is_modulated):
    if is_modulated:
        layer = ops.DeformConv2d(12, 6, (3, 2), (2, 1), (1, 0), (2, 1), groups=2, bias=False)
        inputs = torch.randn(2, 12, 9, 8), 3 * torch.randn(2, 36, 4, 7), torch.rand(2, 18, 4, 7)
    else:
        layer = ops.DeformConv2d(4, 6, 3, padding=1)
        inputs = torch.randn(1, 4, 8, 8), torch.randn(1, 18, 8, 8)
    check(randomize(layer), *inputs, units=(GPU, CPU))


@pytest.mark.slow
@torch.no_grad()
def test_a_detector_runs_whole():
    settings = {"weights_backbone": None, "num_classes": 5, "rpn_post_nms_top_n_test": 30}
    module = detection.fasterrcnn_mobilenet_v3_large_320_fpn(**settings, min_size=128, max_size=160)
    randomize(module)
    model = pumice.compile(module, ([torch.rand(3, 96, 120)],), **GPU)
    for _ in range(2):
        pictures = [torch.rand(3, 96, 120)]
        expected = module(pictures)
        assert len(expected[0]["boxes"]) > 1
        assert_matches(model(pictures), expected)
