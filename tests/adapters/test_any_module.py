"""`adapt`, on networks that were trained without this package."""

import copy

import pytest
import timm
import torch
from helpers import assert_same_tensors
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

from domainbed_daerm import DaermError, adapt

MEANS = 3 * torch.eye(8)[:3]


def clusters(count, shift=0.0):
    y = torch.arange(count) % 3
    return MEANS[y] + 0.5 * torch.randn(count, 8) + shift, y


@pytest.fixture
def mlp():
    network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(30):
        x, y = clusters(60)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def accuracy(network, x, y):
    return float((network(x).argmax(1) == y).float().mean())


def test_it_mends_a_shift_and_leaves_the_module_as_it_is(mlp):
    x, y = clusters(300, shift=0.8 * MEANS[0])
    before = copy.deepcopy(mlp.state_dict())
    adapted = adapt(mlp, x, reference=clusters(300)[0])
    assert accuracy(adapted, x, y) > accuracy(mlp, x, y) + 0.03
    assert type(adapted) is nn.Sequential and not adapted.training

    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.zero_()
    assert_same_tensors(before, mlp.state_dict())
    assert mlp.training


def test_a_tensor_an_array_and_a_labelled_loader_give_the_same(mlp):
    x, y = clusters(100, shift=1.0)
    reference = clusters(100)[0]
    expected = adapt(mlp, x, reference)(x)
    for source in (x.double().numpy(), DataLoader(TensorDataset(x, y), batch_size=7)):
        torch.testing.assert_close(adapt(mlp, source, reference)(x), expected, atol=1e-4, rtol=1e-4)


def test_without_a_reference_it_says_what_it_assumes():
    resnet = timm.create_model("resnet10t", num_classes=3).eval()
    x = torch.randn(12, 3, 32, 32) + 1
    with pytest.warns(UserWarning, match="classes were even.*batch norms"):
        adapted = adapt(resnet, x)
    assert type(adapted) is type(resnet)
    assert not torch.allclose(adapted.forward_features(x), resnet.forward_features(x))


def test_a_hugging_face_model_keeps_its_kind_of_output():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes)
    vit = transformers.ViTForImageClassification(config).eval()
    x = torch.randn(30, 3, 16, 16)
    loader = DataLoader([{"pixel_values": picture, "labels": 0} for picture in x], batch_size=8)
    logits = adapt(vit, loader, reference=torch.randn(30, 3, 16, 16))(pixel_values=x).logits
    assert logits.shape == (30, 3)
    assert not torch.allclose(logits, vit(x).logits)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "change",
    [
        lambda network: nn.utils.weight_norm(network[2]),
        lambda network: nn.utils.parametrizations.weight_norm(network[2]),
        lambda network: prune.identity(network[2], "weight"),
        lambda network: network.append(nn.LogSoftmax(1)),
    ],
    ids=["older weight_norm", "weight_norm", "pruned", "log-softmax"],
)
def test_another_form_of_the_same_network_is_adapted_alike(mlp, change):
    x, _ = clusters(300, shift=0.8 * MEANS[0])
    reference = clusters(300)[0]
    expected = adapt(mlp, x, reference)(x).softmax(1)
    before = mlp(x).softmax(1)
    change(mlp)
    torch.testing.assert_close(adapt(mlp, x, reference)(x).softmax(1), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(mlp(x).softmax(1), before)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Flatten(0)], ids=["a column", "a vector"])
def test_one_logit_is_adapted_as_two_with_that_difference_are(ending):
    two = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).requires_grad_(False)
    one = nn.Sequential(*two[:2], nn.Linear(16, 1), ending).requires_grad_(False)
    one[2].weight.copy_(two[2].weight.diff(dim=0))
    one[2].bias.copy_(two[2].bias.diff())
    x, _ = clusters(200, shift=0.3)
    logits = adapt(one, x, reference=x - 0.3)(x)
    assert logits.shape == one(x).shape
    torch.testing.assert_close(logits.flatten(), adapt(two, x, x - 0.3)(x).diff().flatten(), atol=1e-4, rtol=1e-3)


def test_a_network_that_ends_in_a_convolution_gets_its_batch_norms_matched():
    network = nn.Sequential(nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.ELU(), nn.Conv1d(4, 2, 6), nn.Flatten()).eval()
    known = torch.randn(300, 1, 8)
    site = 2 * known + 1
    adapted = adapt(network, site, reference=known)
    assert (adapted(site) - network(known)).norm() < 0.7 * (network(site) - network(known)).norm()


@pytest.mark.parametrize("classes", [1, 2])
def test_a_reference_from_the_top_of_a_sorted_file_is_set_aside(mlp, classes):
    x, _ = clusters(300, shift=0.2 * MEANS[0])
    known, y = clusters(600)
    with pytest.warns(UserWarning, match="Without `reference`"):
        expected = adapt(mlp, x)(x)
    with pytest.warns(UserWarning, match="seems to lack classes"):
        torch.testing.assert_close(adapt(mlp, x, reference=known[y < classes])(x), expected)


def test_a_narrow_supports_mix_is_not_taken_on(mlp):
    x, y = clusters(600)
    between_classes = MEANS.mean(0)[None]

    def chance_of_the_absent_class(network):
        return float(network(between_classes).softmax(1)[0, 2].detach())

    unadapted = chance_of_the_absent_class(mlp)
    assert chance_of_the_absent_class(adapt(mlp, x[y < 2], x)) > unadapted - 0.02


@pytest.mark.parametrize(
    "module, inputs, message",
    [
        (print, torch.ones(9, 4), "torch module with weights"),
        (nn.Linear(4, 2), torch.ones(9, 3, 4), r"shape \(9, 3, 2\)"),
        (nn.Linear(4, 2), torch.ones(9, 4, dtype=torch.uint8), "floating-point"),
        (nn.Sequential(nn.Linear(4, 2), nn.Softmax(1)), torch.arange(36.0).view(9, 4), "such as a softmax"),
    ],
)
def test_what_cannot_be_adapted_is_refused(module, inputs, message):
    with pytest.raises(DaermError, match=message):
        adapt(module, inputs, reference=inputs)
