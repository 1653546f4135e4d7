import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ALGORITHMS, DEVICE, TINY, UNMENDED, Operations, assert_same_tensors, flipping_domains, prepared

from domainbed_daerm import DAERM, DaermError, DAERMPlus, coral_penalty, mmd_penalty
from domainbed_daerm.algorithm.steps import draw_step, label_loss
from domainbed_daerm.data.feed import Support
from domainbed_daerm.variants.erm import WeightAverage

BATCHES = [domain.tensors for domain in flipping_domains([0, 1, 0], size=24)]
SOURCES = [x for x, _ in BATCHES]


def pretrained(kind=DAERM, domains=3, **hparams):
    return prepared(kind((8,), 2, domains, TINY | hparams), SOURCES[:domains])


def known(algorithm, position):
    """The predictor for a training domain."""
    return algorithm.adapt(Support([], position))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_on_the_device_and_folds(name):
    domains = [[t.to(DEVICE) for t in d.tensors] for d in flipping_domains([0, 0, 0, 0])]
    algorithm = ALGORITHMS[name]((8,), 2, 3, TINY | {"mmd_gamma": 0.01})
    prepared(algorithm, [x.cpu() for x, _ in domains[:3]], DEVICE)
    for _ in range(30):
        algorithm.update(domains[:3])
    x, y = domains[3]
    predictor = algorithm.eval().adapt(Support(x.split(64)))
    assert (predictor(x).argmax(1) == y).float().mean() > 0.9
    torch.testing.assert_close(predictor.folded()(x), predictor(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name, penalty", [("DAERM", None), ("DAMMD", mmd_penalty), ("DACORAL", coral_penalty)])
def test_a_step_is_the_papers(name, penalty):
    algorithm = pretrained(ALGORITHMS[name], mmd_gamma=0.7, optimizer="sgd", weight_decay=0.1, **UNMENDED)
    net = copy.deepcopy(algorithm.network)
    means = torch.stack([algorithm.encoder.embedding(x).mean(0) for x, _ in BATCHES]).detach()
    codes = (means - means.mean(0)) / (means - means.mean(0)).square().mean().sqrt()
    weight = torch.cat([net.bottleneck.weight, net.shift.weight], 1)
    joined = [torch.cat([net.featurizer(x), code.expand(len(x), -1)], 1) for (x, _), code in zip(BATCHES, codes)]
    hidden = [F.linear(j, weight, net.bottleneck.bias).relu() for j in joined]
    loss = sum(F.cross_entropy(net.classifier(h), y) for h, (_, y) in zip(hidden, BATCHES)) / 3
    (loss + 0.7 * penalty(hidden) if penalty else loss).backward()

    logged = algorithm.update(BATCHES)
    assert logged == pytest.approx(
        {"loss": loss.item(), **({"penalty": penalty(hidden).item()} if penalty else {})}, rel=1e-4
    )
    expected = {key: (p - 0.01 * (p.grad + 0.1 * p)).detach() for key, p in net.named_parameters()}
    assert_same_tensors(algorithm.network.state_dict(), expected, rtol=1e-4, atol=1e-6)


def test_pretraining_learns_to_tell_domains_apart():
    sources = [torch.randn(100, 8) + 4 * torch.eye(8)[i] for i in range(3)]
    algorithm = DAERM((8,), 2, 3, TINY | UNMENDED | {"proto_steps": 150, "proto_mixup": False})
    prepared(algorithm, sources)
    fresh = torch.randn(100, 8) + 4 * torch.eye(8)[2]
    assert (
        torch.cdist(algorithm.encoder.embedding(fresh), algorithm.encoder.prototypes).argmin(1) == 2
    ).float().mean() > 0.9
    assert algorithm.status.pretraining["proto_acc"] > 0.9


def test_pretraining_ignores_the_job_and_leaves_its_random_state():
    first = pretrained()
    torch.manual_seed(5)
    second = DAERM((8,), 2, 3, TINY | {"lr": 0.5, "batch_size": 3, "mlp_dropout": 0.5})
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    prepared(second, SOURCES)
    assert_same_tensors(first.encoder.state_dict(), second.encoder.state_dict())
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()


def test_the_embedding_stays_frozen_with_its_batch_norm():
    batches = [(torch.rand(4, 3, 32, 32) + i, torch.arange(4) % 2) for i in range(2)]
    algorithm = DAERM((3, 32, 32), 2, 2, {"proto_steps": 1, "proto_batch_size": 4})
    prepared(algorithm, [x for x, _ in batches])
    before = copy.deepcopy(algorithm.encoder.state_dict())
    algorithm.train()
    algorithm.update(batches)
    algorithm.adapt(Support([torch.rand(4, 3, 32, 32)]))
    assert_same_tensors(before, algorithm.encoder.state_dict())


def test_one_domain_ignores_the_prototype():
    algorithm = pretrained(domains=1)
    algorithm.update(BATCHES[:1])
    assert not algorithm.adapt(Support(SOURCES[1:2])).code.vector.any()


def test_by_hand_the_first_updates_pretrain_with_one_warning():
    domains = [domain.tensors for domain in flipping_domains([0, 1], size=400)]
    algorithm = DAERM((8,), 2, 2, TINY)
    start = copy.deepcopy(algorithm.network.state_dict())
    with pytest.warns(UserWarning, match="by hand") as caught:
        assert all("proto_loss" in algorithm.update(domains) for _ in range(5))
        assert_same_tensors(start, algorithm.network.state_dict())
        assert all("proto_loss" not in algorithm.update(domains) for _ in range(60))
        for x, y in (domain.tensors for domain in flipping_domains([0, 1], size=400, seed=1)):
            assert (algorithm.predict(x).argmax(1) == y).float().mean() > 0.95
    assert len(caught) == 1


def test_a_plus_step_blends_inputs_labels_and_codes_alike():
    algorithm = pretrained(DAERMPlus, virtual_domains=1, proto_redraw=0, proto_steps=0, centred_scale=None)
    for layer in (algorithm.network.gain.linear, algorithm.network.shift):
        torch.nn.init.normal_(layer.weight, std=0.02)
    plan, expected = draw_step(np.arange(3), np.full(3, 24), algorithm.settings, algorithm.status.seed, 0), 0
    for own, (other, w) in enumerate(zip(plan.right, plan.weights)):
        assert other != own
        x = w * BATCHES[own][0] + (1 - w) * BATCHES[other][0]
        logits = algorithm.network.folded(
            w * known(algorithm, own).code.vector + (1 - w) * known(algorithm, other).code.vector
        )(x)
        expected += (
            w * F.cross_entropy(logits, BATCHES[own][1]) + (1 - w) * F.cross_entropy(logits, BATCHES[other][1])
        ).item() / 3
    assert algorithm.update(BATCHES)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_centred_step_follows_the_formula_and_prediction_uses_its_mean():
    plain = {"virtual_domains": 0, "proto_redraw": 0, "weight_average": False, "optimizer": "sgd"}
    algorithm = pretrained(DAERMPlus, centred_scale=2, **plain)
    torch.nn.init.normal_(algorithm.network.gain.linear.weight, std=0.02)
    x, y = (torch.cat(column) for column in zip(*BATCHES))
    codes = torch.stack([known(algorithm, position).code.vector for position in range(3)]).repeat_interleave(24, 0)

    def formula(net, mean):
        units = net.bottleneck(2 * (net.featurizer(x) - mean))
        return net.classifier((units * (1 + net.gain.linear(codes)) + net.shift(codes)).relu())

    net = copy.deepcopy(algorithm.network)
    mean = net.featurizer(x).mean(0)
    F.cross_entropy(formula(net, mean), y).backward()
    algorithm.update(BATCHES)
    expected = {key: (p - 0.01 * p.grad).detach() for key, p in net.named_parameters()}
    expected["centring.mean"] = mean.detach()
    assert_same_tensors(algorithm.network.state_dict(), expected, rtol=1e-4, atol=1e-6)

    # Left in training mode on purpose: a test batch must neither supply the mean nor move it.
    first = formula(algorithm.network, expected["centring.mean"])[:1]
    torch.testing.assert_close(known(algorithm, 0)(x[:1]), first)
    torch.testing.assert_close(algorithm.network.folded(codes[0])(x[:1]), first)
    torch.testing.assert_close(algorithm.network.centring.mean, expected["centring.mean"])


def test_a_step_too_narrow_to_stand_for_all_domains_centres_on_a_running_mean():
    x, y = BATCHES[0]
    for algorithm, minibatches in (
        (pretrained(domains_per_step=2, virtual_domains=0), BATCHES),
        (pretrained(domains=1), [(x[:1], y[:1])]),
    ):
        mean = algorithm.network.featurizer(torch.cat([x for x, _ in minibatches])).mean(0)
        algorithm.update(minibatches)
        torch.testing.assert_close(algorithm.network.centring.mean, 0.05 * mean)


def trained(name, domains, classes, steps, **hparams):
    algorithm = prepared(
        ALGORITHMS[name](domains[0][0].shape[1:], classes, len(domains), hparams), [x for x, _ in domains]
    )
    for _ in range(steps):
        algorithm.update([(x[rows], y[rows]) for x, y in domains for rows in [torch.randint(len(x), (32,))]])
    return algorithm.eval()


def test_from_scratch_it_keeps_up_with_erm_on_many_classes_and_on_a_site_that_lacks_some():
    y, means = torch.arange(1000) % 50, 0.5 * torch.randn(50, 64)
    *domains, (x, _) = [((means[y] + 0.02 * torch.randn(64) + torch.randn(1000, 64)).relu(), y) for _ in range(4)]
    cases = {"ERM": ("ERM", {}), "DAERM": ("DAERM", {}), "unmended": ("DAERM", UNMENDED)}
    scores = {}
    for label, (name, hparams) in cases.items():
        algorithm = trained(name, domains, 50, 100, proto_steps=30, **hparams)
        hits = [algorithm.adapt(Support([x[y < n]]))(x[y < n]).argmax(1) == y[y < n] for n in (50, 10)]
        scores[label] = np.array([hit.float().mean() for hit in hits])
    assert (scores["DAERM"] > scores["ERM"] - 0.01).all() and scores["unmended"][0] < scores["ERM"][0] - 0.03, scores


def test_a_redraw_leaves_a_faint_difference_between_domains_readable():
    encoder = prepared(DAERM((8,), 2, 2, TINY), [d.tensors[0] for d in flipping_domains([0, 1])]).encoder
    redrawn = encoder.redraws(torch.zeros(2000, dtype=torch.long), torch.rand(2000, 8))[:, : encoder.size]
    between = encoder.standardiser(encoder.prototypes)[:, : encoder.size].var(0, unbiased=False).mean()
    assert redrawn.var(0).mean() / between == pytest.approx(0.1, abs=0.03)


def test_plus_learns_with_a_young_convolutional_network():
    """Bars that lie or stand, on each domain's own noise. Pooled features start out almost constant."""
    y = torch.arange(3 * 64) % 2
    x = 0.5 * torch.rand(3 * 64, 1, 8, 8) + 0.3 * torch.rand(3, 1, 8, 8).repeat_interleave(64, 0)
    x[y == 0, :, 4, 3:6] += 0.5
    x[y == 1, :, 3:6, 4] += 0.5
    algorithm = DAERMPlus((1, 8, 8), 2, 3, {})
    prepared(algorithm, x.split(64))
    for _ in range(10):  # without centring it is still at chance then
        rows = torch.randint(64, (3, 8)) + 64 * torch.arange(3)[:, None]
        algorithm.update([(x[some], y[some]) for some in rows])
    assert (known(algorithm, 0)(x[:64]).argmax(1) == y[:64]).float().mean() > 0.9


def test_redrawn_codes_average_to_the_prototypes():
    algorithm = pretrained(DAERMPlus)
    every_point = np.tile((np.arange(24) + 0.5) / 24, (2, 1))
    redrawn = algorithm.encoder.redraws(torch.tensor([2, 0]), torch.tensor(every_point))
    torch.testing.assert_close(
        redrawn, torch.stack([known(algorithm, 2).code.vector, known(algorithm, 0).code.vector]), atol=1e-4, rtol=0
    )


def test_the_average_weights_step_t_by_a_cubic():
    algorithm, history = pretrained(weight_average=True), []
    for _ in range(6):
        algorithm.update(BATCHES)
        history.append(algorithm.network.classifier.weight.detach().clone())
    shares = [(t + 1) * (t + 2) * (t + 3) for t in range(6)]
    torch.testing.assert_close(
        algorithm.average.network.classifier.weight, sum(s * w for s, w in zip(shares, history)) / sum(shares)
    )


def test_a_label_set_shares_the_target_evenly():
    logits = torch.randn(2, 4)
    expected = F.cross_entropy(logits, torch.tensor([[0.5, 0, 0, 0.5], [0, 1, 0, 0]]), reduction="none")
    torch.testing.assert_close(label_loss(logits, torch.tensor([[0, 3], [1, -1]])), expected)


def test_bf16_is_close_but_not_equal():
    losses = []
    for bf16 in (False, True):
        torch.manual_seed(0)
        losses.append(pretrained(bf16=bf16, proto_steps=0, proto_scale=0).update(BATCHES)["loss"])
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_bad_loss_stops_before_it_touches_the_weights():
    algorithm = pretrained(centred_scale=None)
    before = copy.deepcopy(algorithm.state_dict())
    with pytest.raises(DaermError, match="loss is nan at step 0"):
        algorithm.update([(x * float("nan"), y) for x, y in BATCHES])
    assert_same_tensors(before, algorithm.state_dict())
    with pytest.raises(DaermError, match="got 2 minibatches"):
        algorithm.update(BATCHES[:2])


def test_torch_compile_trains_through_the_compiler_to_the_same_weights(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # traces as the default one does, and needs no C++ compiler
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda module: compile_(module, backend=backend))
    plain = pretrained(DAERMPlus)
    compiled = DAERMPlus((8,), 2, 3, TINY | {"torch_compile": True})
    compiled.load_state_dict(plain.state_dict())
    for _ in range(3):
        assert compiled.update(BATCHES) == pytest.approx(plain.update(BATCHES), rel=1e-4)
    assert len(graphs) == 1
    assert_same_tensors(compiled.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_foreach", [True, False])
def test_the_average_is_the_weighted_mean_in_a_few_operations_however_deep_the_network(monkeypatch, has_foreach):
    if not has_foreach:
        monkeypatch.delattr(torch, "_foreach_copy_")
    network = torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(20)))
    average = WeightAverage(network, power=1)
    for step, value in enumerate([3, 6, 12]):
        for tensor in network.state_dict().values():
            tensor.fill_(value)
        with Operations() as operations:
            average.update(network, step)
    for name, tensor in average.network.state_dict().items():
        expected = 12 if name.endswith("num_batches_tracked") else (1 * 3 + 2 * 6 + 3 * 12) / 6
        torch.testing.assert_close(tensor, torch.full_like(tensor, expected))
    assert (len(operations.names) == 2) == has_foreach
