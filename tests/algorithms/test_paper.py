"""Algorithms 1 and 2 of Dubey et al., written out from their formulas, and the paper's ablations."""

import copy
import itertools

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import ALGORITHMS, TINY, assert_same_tensors, flipping_domains, image_tree, prepared, records_of, save_npz
from torch.utils.data import ConcatDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_daerm import DAERM, DaermError, load
from domainbed_daerm.algorithm.predicting import Predictor
from domainbed_daerm.data.feed import Feed, Support
from domainbed_daerm.data.inputs import TensorInputs
from domainbed_daerm.data.splits import holdout
from domainbed_daerm.paper import daerm as paper
from domainbed_daerm.storage.files import cache_folder

SHAPE = (3, 8, 8)
INPUTS = [torch.randn(210, *SHAPE, generator=torch.Generator().manual_seed(d)) + d for d in range(5)]


@pytest.fixture
def backbone(tmp_path):
    torch.save(timm.create_model("resnet10t").state_dict(), tmp_path / "w.pth")
    return {"backbone": "resnet10t", "backbone_weights": str(tmp_path / "w.pth")}


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


def assert_same_gradients(ours, reference):
    for name, expected in gradients(reference).items():
        assert (gradients(ours)[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-7, name


@pytest.mark.parametrize("domains", [3, 5])
def test_algorithm_1(backbone, domains):
    algorithm = DAERM(SHAPE, 2, domains, backbone)
    phi, run = copy.deepcopy(algorithm.encoder.embedding), algorithm.encoder.start_pretraining(seed=0)
    assert (phi[1].in_features, phi[1].out_features, len(phi)) == (512, 1024, 2)
    feed = Feed([TensorInputs(x) for x in INPUTS[:domains]], torch.device("cpu"))
    plan, count = run.plans(feed)(0), min(domains, 4)

    real = [INPUTS[d][rows] for d, rows in zip(plan.domains, plan.indices.reshape(count, 32))]
    pairs = list(zip(plan.left, plan.right, plan.weights))[count:]
    assert len(pairs) == count == len(set(plan.domains)) and all(a != b and 0.2 <= w <= 0.8 for a, b, w in pairs)
    episode = [phi(x) for x in real + [w * real[a] + (1 - w) * real[b] for a, b, w in pairs]]
    prototypes, loss = [points[:16].mean(0) for points in episode], 0
    for own, points in enumerate(episode):
        for query in points[16:]:
            distances = torch.stack([(query - prototype).square().sum() for prototype in prototypes])
            loss = loss + (distances[own] + (-distances).logsumexp(0)) / (16 * len(episode))
    loss.backward()

    run.step(*feed.steps(run.plans(feed), [0]))
    assert run.summary()["proto_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(algorithm.encoder.embedding, phi)


def coral(a, b):
    return (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()


def mmd(a, b):
    def kernel(x, y):
        return sum((-(10.0**power) * (x[:, None] - y).square().sum(2)).exp() for power in range(-3, 4)).mean()

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


@pytest.mark.parametrize("name, distance", [("DAERM", None), ("DAMMD", mmd), ("DACORAL", coral)])
def test_algorithm_2(backbone, name, distance):
    algorithm = prepared(ALGORITHMS[name](SHAPE, 3, 3, backbone | {"proto_steps": 1}), INPUTS[:3])
    net, phi = copy.deepcopy(algorithm.network), algorithm.encoder.embedding

    def hidden(net, x, unlabelled):
        prototype = phi(unlabelled[:200]).mean(0).detach()
        joined = torch.cat([net.projection(net.featurizer(x)), prototype.expand(len(x), -1)], 1)
        assert joined.shape[1] == 2048 and net.bottleneck.out_features == 1024
        return F.linear(joined, torch.cat([net.bottleneck.weight, net.shift.weight], 1), net.bottleneck.bias).relu()

    batches = [(x[-6:], torch.arange(6) % 3) for x in INPUTS[:3]]
    layers = [hidden(net, x, INPUTS[d]) for d, (x, _) in enumerate(batches)]
    expected = {"loss": sum(F.cross_entropy(net.classifier(h), y) for h, (_, y) in zip(layers, batches)) / 3}
    if distance:
        expected["penalty"] = sum(distance(a, b) for a, b in itertools.combinations(layers, 2)) / 3
    sum(expected.values()).backward()
    assert algorithm.update(batches) == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-4)
    assert_same_gradients(algorithm.network, net)

    new, net = INPUTS[4][:200], algorithm.eval().network
    predictor, logits = algorithm.adapt(Support([new])), net.classifier(hidden(net, new[:5], new))
    for function in (predictor, predictor.folded()):
        torch.testing.assert_close(function(new[:5]), logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "given, spread", [({"proto_scale": 3}, 3), ({"proto_scale": 0}, 0), ({"proto_standardize": True}, 1)]
)
def test_a_job_that_asks_for_a_scale_gets_it(backbone, given, spread):
    encoder = prepared(DAERM(SHAPE, 2, 3, backbone | given | {"proto_steps": 0}), [x[:9] for x in INPUTS[:3]]).encoder
    assert encoder.standardiser(encoder.prototypes).square().mean().sqrt() == pytest.approx(spread, rel=1e-3)


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: ConcatDataset([d])], ids=["folder", "as Spawrious"])
def test_no_prototype_sees_domainbeds_augmentation(stock_train, tmp_path, wrap):
    image_tree(tmp_path / "data", side=40)
    plain = transforms.Compose([transforms.Resize((28, 28)), transforms.ToTensor()])
    steps = [transforms.RandomResizedCrop(28), transforms.RandomHorizontalFlip(), transforms.ColorJitter(0.9)]
    augment = transforms.Compose([*steps, transforms.RandomGrayscale(), transforms.ToTensor()])
    domains = [wrap(ImageFolder(tmp_path / "data" / name, plain if name == "a" else augment)) for name in "abc"]
    x = torch.stack([image for image, _ in ImageFolder(tmp_path / "data/b", plain)])[holdout(10, 0.2, 0, 1)[0]]
    hparams = {"proto_steps": 1, "proto_batch_size": 2, "batch_size": 2}
    encoder = load(stock_train(domains, hparams=hparams, steps=1)).trained.encoder
    torch.testing.assert_close(encoder.prototypes[0], next(encoder.embed([x])).mean(0), atol=1e-5, rtol=1e-4)


FLIPS = flipping_domains([0, 1, 0, 1, 1], size=400)


@pytest.fixture(params=["DomainBed", "daerm train"])
def train(request, daerm, tmp_path):
    def run(source, name="DAERM", **more):
        hparams = TINY | {"proto_source": source, "proto_steps": 60} | more
        if request.param == "DomainBed":
            return request.getfixturevalue("stock_train")(
                FLIPS, name, hparams, test_envs=[4], steps=120, checkpoint_freq=999
            )
        options = [
            "--test_envs",
            4,
            "--steps",
            120,
            "--checkpoint_freq",
            999,
            "--hparams",
            hparams,
            "--algorithm",
            name,
        ]
        daerm("train", save_npz(tmp_path / "d.npz", FLIPS), *options, "--output_dir", tmp_path / name / source)
        return tmp_path / name / source

    return run


@pytest.mark.parametrize("source", ["softmax", "mean"])
def test_other_embeddings_adapt_too_and_load(train, source):
    run = train(source)
    first, last = records_of(run)
    assert last["env4_in_acc"] > 0.9 and first["proto_acc"] > (0.3 if source == "softmax" else 0.55)
    (x, y), model = FLIPS[4].tensors, load(run)
    assert (model.adapt(x)(x).argmax(1) == y).float().mean() > 0.9
    assert model.adapt(x).prototype.mean.shape == (32 if source == "mean" else 8,)  # the backbone's width, or Φ's


def test_random_trains_as_usual_and_gives_a_new_domain_anothers_prototype(train, monkeypatch):
    usual, given, call = records_of(train("prototype"))[-1], [], Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda self, x: given.append(self.code.vector.cpu()) or call(self, x))
    run = train("random")
    assert all(records_of(run)[-1][key] == usual[key] for key in ("loss", "env0_in_acc", "env3_out_acc"))
    assert len(list(cache_folder().glob("*.safetensors"))) == 1 and len(torch.stack(given).unique(dim=0)) == 4
    model, x = load(run), FLIPS[4].tensors[0]
    assert torch.equal(model.adapt(x)(x), model.adapt(x + 1)(x))


def test_none_is_plain_erm(train, request):
    none, erm = train("none"), train("prototype", "ERM")
    assert load(none).adapt(FLIPS[0].tensors[0]).prototype is None and records_of(none)[-1]["env4_in_acc"] < 0.9
    states = [load(run).state_dict() for run in (none, erm)]
    assert {k: v.shape for k, v in states[0].items() if "extra" not in k} == {
        k: v.shape for k, v in states[1].items() if "extra" not in k
    }
    if (none / "model.safetensors").exists():  # DomainBed's loaders draw from the random state that we move
        assert_same_tensors(*(load(run).trained.network.state_dict() for run in (none, erm)))
        assert np.isclose(records_of(none)[-1]["loss"], records_of(erm)[-1]["loss"])


def test_an_ablation_is_refused_where_it_cannot_be_what_it_says():
    with pytest.raises(DaermError, match="proto_steps is 0"):
        ALGORITHMS["DAERMPlus"]((8,), 2, 2, {"proto_source": "softmax"})
    with pytest.raises(DaermError, match="needs the splits"):
        DAERM((8,), 2, 2, {"proto_source": "mean"}).update([domain.tensors for domain in FLIPS[:2]])


@pytest.mark.parametrize("name", ["DAERM", "DAMMD", "DACORAL"])
def test_on_a_pretrained_backbone_our_class_gives_the_very_bits_of_the_papers(backbone, name):
    results = []
    for kind in (getattr(paper, name), ALGORITHMS[name]):
        torch.manual_seed(0)
        algorithm = prepared(kind(SHAPE, 3, 3, backbone | {"proto_steps": 1}), [x[:40] for x in INPUTS[:3]])
        losses = algorithm.update([(x[-6:], torch.arange(6) % 3) for x in INPUTS[:3]])
        results.append((losses, algorithm.eval().predict(INPUTS[4][:20]).tolist()))
    assert results[0] == results[1]
