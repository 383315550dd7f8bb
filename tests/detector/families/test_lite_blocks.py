"""The multiscale-lite paper's blocks, against their equations written as plain loops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from aro_detector.families.yolo.models.blocks import BatchFreeNorm
from aro_detector.families.yolo.models.gfpn import SoftPool, bilinear_upsample, log2n_links
from aro_detector.families.yolo.models.shuffle import ShuffleUnit
from aro_detector.families.yolo.models.transformers import AtrousAttention, ConvolutionalAttention


@pytest.fixture
def x():
    torch.manual_seed(0)
    return 3 * torch.randn(2, 32, 4, 6)


def test_batch_free_norm_follows_equation_1_whatever_the_batch(x):
    group = x[1, 4:8]
    expected = (group - group.mean()) / (group.var(correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(BatchFreeNorm(32)(x)[1, 4:8], expected)


def test_a_shuffle_unit_interleaves_its_untouched_half(x):
    unit = ShuffleUnit(32, 32, 1, rep=True, batch_free=True)
    torch.testing.assert_close(unit(x), F.channel_shuffle(torch.cat([x[:, :16], unit.main(x[:, 16:])], 1), 2))


def test_softpool_follows_equations_9_and_10(x):
    window = x[1, 3, 2:4, 4:6].flatten().tolist()
    weights = [p * min(max(p + 3, 0), 6) / 6 + 1 for p in window]
    expected = sum(weight * p for weight, p in zip(weights, window, strict=True)) / sum(weights)
    assert SoftPool()(x)[1, 3, 1, 2].item() == pytest.approx(expected, abs=1e-5)


def test_upsampling_is_bilinear(x):
    for each in (x, x[..., :1, :1]):
        torch.testing.assert_close(bilinear_upsample(each), F.interpolate(each, scale_factor=2, mode="bilinear"))


def test_a_layer_has_log2n_links():
    assert [log2n_links(layer) for layer in (1, 3, 4, 9)] == [[0], [2, 1], [3, 2, 0], [8, 7, 5, 1]]
    assert all(len(log2n_links(layer)) == math.floor(math.log2(layer)) + 1 for layer in range(1, 40))


@torch.no_grad()
def test_convolutional_attention_mixes_each_window(x):
    block, padded = ConvolutionalAttention(32), F.pad(x, (1, 1, 1, 1))
    logits = block.similarity(F.avg_pool2d(x, 2)).unflatten(1, (2, 9, 9))
    values = [projection(padded) for projection in block.values]
    expected = torch.zeros_like(padded)
    for row, column, head, target, source in itertools.product(*map(range, (2, 3, 2, 9, 9))):
        weight = (logits[:, head, target, :, row, column] / 4).softmax(1)[:, source, None]
        channels = slice(16 * head, 16 * head + 16)
        value = values[source][:, channels, 2 * row + source // 3, 2 * column + source % 3]
        expected[:, channels, 2 * row + target // 3, 2 * column + target % 3] += weight * value
    torch.testing.assert_close(block(x), expected[..., 1:-1, 1:-1])


@torch.no_grad()
def test_atrous_attention_follows_equations_5_to_7(x):
    block = AtrousAttention(32, reduction=2)
    padded = F.pad(block.query(x), (5, 5, 5, 5))

    def taps(rate):
        shifts = itertools.product((5 - rate, 5, 5 + rate), repeat=2)
        return torch.stack([padded[..., down : down + 4, right : right + 6] for down, right in shifts], -1)

    kernel = block.shared.weight.view(32, 1, 1, 9)
    queries = sum(F.silu((taps(rate) * kernel).sum(-1)) for rate in (1, 3, 5)) + taps(1).mean(-1)
    inputs = queries, *block.key_and_value(F.avg_pool2d(x, 2)).chunk(2, 1)
    expected = F.scaled_dot_product_attention(*(each.reshape(2, 2, 16, -1).mT for each in inputs))
    torch.testing.assert_close(block(x), expected.mT.reshape(x.shape))
