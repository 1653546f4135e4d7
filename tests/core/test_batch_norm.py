import copy

import pytest
import torch
from helpers import assert_same_tensors
from timm.layers import BatchNormAct2d
from torch import nn

from domainbed_daerm import DaermError
from domainbed_daerm.core.ranks import Ranks, share_statistics


@pytest.mark.parametrize(
    "stock, shape", [(nn.BatchNorm2d(3, momentum=0.9), (4, 3, 2, 5)), (nn.BatchNorm1d(3, affine=False), (6, 3))]
)
def test_it_is_torchs_batch_norm(stock, shape):
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours, x, upstream = copy.deepcopy(stock), (3 * torch.randn(shape) + 2).requires_grad_(), torch.randn(shape)
    share_statistics(ours, Ranks())
    for training in (True, False):
        results = []
        for layer in (stock, ours):
            y = layer.train(training)(x)
            results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
        assert_same_tensors(stock.state_dict(), ours.state_dict(), atol=1e-5, rtol=1e-5)


def test_a_layer_that_does_more_is_refused_unless_frozen():
    with pytest.raises(DaermError, match="Set freeze_bn"):
        share_statistics(BatchNormAct2d(3), Ranks())
    frozen = BatchNormAct2d(3).eval()
    share_statistics(frozen, Ranks())
    assert frozen(torch.randn(2, 3, 4, 4)).min() == 0  # its ReLU is still there
