"""The fast backbone. CUDA graphs have a stand-in that, like them, replays kernels into the same buffers."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import ALGORITHMS, DEVICE, Operations, assert_same_tensors, prepared
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from domainbed_daerm import DaermError
from domainbed_daerm.core.seeding import seeded
from domainbed_daerm.networks import fast, graphs
from domainbed_daerm.networks.backbones import without_weights
from domainbed_daerm.networks.fast import foldable_pairs

pytestmark = pytest.mark.filterwarnings("error:`fast` goes on")


class Graph(TorchDispatchMode):
    """Runs no Python when replayed, and refuses what a capture would: values read back, and shapes made from them."""

    replayed = 0

    def __init__(self, stage):
        super().__init__()
        self.kernels = []
        with self:
            stage()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags):
            raise RuntimeError(f"{kernel} cannot be captured")
        result = kernel(*args, **(kwargs or {}))
        self.kernels.append((kernel, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    @_disable_current_modes()  # to a count of launches, a replay is one
    def __call__(self):
        Graph.replayed += 1
        for kernel, args, kwargs, buffers in self.kernels:
            for buffer, value in zip(tree_leaves(buffers), tree_leaves(kernel(*args, **kwargs))):
                if buffer is not None and buffer.data_ptr() != value.data_ptr():
                    buffer.data.copy_(value)


@pytest.fixture
def replaying(monkeypatch):
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", lambda stages: [Graph(stage) for stage in stages])
    monkeypatch.setattr(graphs, "PATIENCE", 0)
    monkeypatch.setattr(Graph, "replayed", 0)
    monkeypatch.setattr(graphs, "_graphs", [])  # so that the end of an earlier test's network drops no graph here


def small(frozen=False):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)]
    return with_statistics(nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())).train(not frozen)


def with_statistics(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return network


def outcome(network, use):
    """The network's state and gradients after `use`, and what that returned."""
    with seeded(0):
        result = use(network)
    found = dict(network.state_dict())
    found |= {f"{name}.grad": p.grad for name, p in network.named_parameters() if p.grad is not None}
    if result is not None:
        found["result"] = result.detach()
    return found


def assert_alike(network, use, bf16=False, rtol=1e-3, atol=1e-4):
    expected = outcome(copy.deepcopy(network), use)
    found = outcome(fast.accelerate(network, bf16), use)
    assert_same_tensors(found, expected, rtol=rtol, atol=atol)


def inputs(rows=5, device="cpu"):
    return torch.randn(rows, 3, 8, 8).to(device)


@pytest.mark.parametrize(
    "make, pairs", [(torchvision.models.resnet18, 20), (lambda: timm.create_model("resnet26"), 29)]
)
def test_folding_gives_the_same_outputs_and_gradients(make, pairs):
    network = with_statistics(make()).double().eval()
    assert len(foldable_pairs(network)) == pairs

    def use(net):
        with torch.profiler.profile() as profile:
            output = net(torch.randn(2, 3, 32, 32).double())
        assert any("batch_norm" in event.name for event in profile.events()) != (net is network)
        output.square().mean().backward()
        return output

    assert_alike(network, use, rtol=1e-7, atol=1e-7)


def test_folding_takes_each_norms_own_epsilon_and_those_without_weights():
    network = small(frozen=True)
    network[1] = nn.BatchNorm2d(4, eps=0.5, affine=False).eval()
    network[1].running_mean.normal_()
    assert len(foldable_pairs(network)) == 2
    assert_alike(network, accumulating)


def test_a_convolution_that_feeds_more_than_its_norm_is_not_folded():
    class Branching(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return self[1](x) + x

    assert foldable_pairs(Branching(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))) == []


def overlapping(net):
    for _ in range(2):
        sum(net(inputs()).square().sum() * weight for weight in (1, 2, 3)).backward()


def accumulating(net):
    for _ in range(3):
        net(inputs()).square().sum().backward()


def differentiating_twice(net):
    grads = torch.autograd.grad(net(inputs()).square().sum(), list(net.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()


def going_back_twice(net):
    first = net(inputs())
    first.sum().backward(retain_graph=True)
    second = net(inputs())
    (first.square().sum() + second.sum()).backward()


def training_a_copy(net):
    accumulating(net)
    other = copy.deepcopy(net)
    nn.init.normal_(other[0].weight)
    return other(inputs()).sum()


def moving_the_weights(net):
    accumulating(net)
    net[0].weight.data = torch.randn(4, 3, 3, 3)
    accumulating(net)
    net.to(memory_format=torch.channels_last)
    accumulating(net)


def changing_modes_and_shapes(net):
    accumulating(net)
    net[1].train(not net[1].training)
    accumulating(net)
    with torch.no_grad():
        return torch.cat([net(inputs(rows)) for rows in (5, 5, 1)])


def replacing_a_layer_and_a_buffer(net):
    accumulating(net)
    net[2] = nn.Sigmoid()
    accumulating(net)
    net[1].running_var = net[1].running_var + 1
    accumulating(net)


def hooking(net):
    accumulating(net)
    net[1].register_forward_pre_hook(lambda _, given: given[0] * 2)
    accumulating(net)


def leaving_a_parameter_unused(net):
    net[2].spare = nn.Parameter(torch.ones(2))
    net[3].requires_grad_(False)
    accumulating(net)


def differentiating_the_input(net):
    accumulating(net)
    x = inputs().requires_grad_()
    return torch.autograd.grad(net(x).square().sum(), x)[0]


TRAPS = [
    overlapping,
    accumulating,
    differentiating_twice,
    going_back_twice,
    training_a_copy,
    moving_the_weights,
    replacing_a_layer_and_a_buffer,
    changing_modes_and_shapes,
    hooking,
    leaving_a_parameter_unused,
    differentiating_the_input,
]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("use", TRAPS)
def test_the_guard_holds_against_each_trap(replaying, use, frozen):
    assert_alike(small(frozen), use)
    assert Graph.replayed > 2  # the first two only check the recording


def test_without_the_guard_the_stand_in_goes_wrong_as_a_graph_would(replaying, monkeypatch):
    monkeypatch.setattr(graphs.Recording, "is_free", True)
    monkeypatch.setattr(graphs.Recording, "recomputed_gradients", lambda self, x, up: self.replayed_gradients(up))
    with pytest.raises(AssertionError, match="grad"):
        assert_alike(small(), overlapping)


class ReadingBack(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


@pytest.mark.parametrize("fault", ["cannot be captured", "random numbers", "differs"])
def test_a_recording_that_fails_or_differs_warns_and_goes_on_eagerly(replaying, monkeypatch, fault):
    network = small().append(
        {"cannot be captured": ReadingBack(), "random numbers": nn.Dropout()}.get(fault, nn.Tanh())
    )
    if fault == "differs":
        monkeypatch.setattr(Graph, "__call__", lambda self: None)
    with pytest.warns(UserWarning, match=fault) as caught:
        assert_alike(network, accumulating)
    assert len(caught) == 1


class Gambling(nn.Module):
    """Doubles its input in about half of the calls, by a draw on the host."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.generator = np.random.default_rng(0) if source == "own" else None

    def forward(self, x):
        draws = {
            "torch": lambda: torch.rand(()).item(),
            "python": random.random,
            "numpy": np.random.rand,
            "own": lambda: self.generator.random(),
        }
        return 2 * x if draws[self.source]() < 0.5 else x


@pytest.mark.parametrize("source", ["torch", "python", "numpy", "own"])
def test_a_network_that_draws_on_the_host_takes_the_branches_that_it_would_without_fast(replaying, source):
    with pytest.warns(UserWarning, match="random numbers"):
        assert_alike(
            small(frozen=True).append(Gambling(source)),
            lambda net: torch.cat([net(inputs()) for _ in range(12)]),
        )
    assert Graph.replayed == 0


def test_a_change_of_mode_before_a_recomputation_is_refused(replaying):
    network = fast.accelerate(small(), False)
    output = network(inputs()).sum()
    network.eval()
    with pytest.raises(DaermError, match="DAERM_GRAPHS=0"):
        torch.autograd.grad(output, list(network.parameters()), create_graph=True)


@pytest.mark.parametrize("cause", ["a failed check", "a release", "a dropped network"])
def test_no_graph_is_replayed_once_another_has_been_freed(replaying, monkeypatch, cause):
    """On a GPU, freeing one frees a workspace that all the earlier ones use."""
    made = []
    capture = graphs.capture

    def noting(stages):
        captured = capture(stages)
        made.extend(map(weakref.ref, captured))
        return captured

    monkeypatch.setattr(graphs, "capture", noting)

    def use(net):
        others = [fast.accelerate(small(), False)]
        waiting = net(inputs())
        if cause == "a failed check":
            with pytest.warns(UserWarning, match="evaluation: its first replay differs"), torch.no_grad():
                others[0](torch.full((2, 3, 8, 8), torch.nan))
        else:
            others[0](inputs())
        earlier = list(made)
        assert all(graph() is not None for graph in earlier)
        if cause == "a release":
            fast.release_recordings(others[0])
        others.clear()
        gc.collect()
        (waiting.square().sum() + net(inputs()).sum()).backward()
        accumulating(net)
        gc.collect()
        if fast.is_replayed(net):
            assert all(graph() is None for graph in earlier)
        made.clear()

    network = small(frozen=True)
    assert_alike(network, use)
    assert fast.is_replayed(network)


def test_the_short_last_batches_of_a_pacs_job_are_never_recorded(replaying, monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 16)
    network = fast.accelerate(nn.Flatten(), False)
    for _ in range(18):
        for images in (1639, 1876, 1336, 3144, 409, 468, 334, 785):
            for batch in torch.ones(images, 1).split(64):
                network(batch)
    assert len(network.forward.recorder.recordings) == 1


@pytest.mark.parametrize("version, expected", [("1.12.1+cu113", False), ("1.13.1", False), ("2.0.0a0+git", True)])
def test_bfloat16_is_the_default_from_torch_2_on(monkeypatch, version, expected):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert fast.uses_bf16(None, torch.device("cuda")) == expected
    assert fast.uses_bf16(True, torch.device("cuda"))


@pytest.mark.parametrize("has_it", [False, True])
def test_a_processor_computes_in_bfloat16_only_if_it_has_the_instructions(monkeypatch, has_it):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it, raising=False)
    for setting, expected in {None: has_it, False: False}.items():
        network = fast.accelerate(small(), setting)
        seen = []
        network[0].register_forward_hook(lambda *call, seen=seen: seen.append(call[2].dtype))
        assert network(inputs()).dtype == torch.float32
        assert seen == [torch.bfloat16 if expected else torch.float32]


def test_a_step_has_few_operations_outside_the_graphs_and_damatch_adds_few(replaying):
    """One for each of ResNet-18's 62 parameters, anywhere in a step, would be too many."""
    hparams = {"backbone": "resnet18", "fast": True, "bottleneck_dim": 8}
    minibatches = [(inputs(2), torch.arange(2)) for _ in range(2)]
    counts = {}
    for name in ("ERM", "DAMatch"):
        with without_weights():
            algorithm = ALGORITHMS[name]((3, 8, 8), 2, 2, hparams)
        algorithm.status.pretrained = True
        prepared(algorithm, [x for x, _ in minibatches]).update(minibatches)
        with Operations() as operations:
            algorithm.update(minibatches)
        counts[name] = len(operations.names)
    assert counts["ERM"] < 62 and counts["DAMatch"] < counts["ERM"] + 62, counts


class OnACard(torch.Tensor):
    """Says that it is on a GPU, so that a CPU takes any branch that depends on that."""

    is_cuda = True


@pytest.mark.parametrize("frozen", [False, True])
def test_a_replay_in_bfloat16_gives_the_very_bits_of_an_eager_call(request, monkeypatch, frozen):
    """A resumed run starts eagerly where an unbroken one replays. With a GPU, these are the real graphs."""
    if DEVICE.type == "cpu":
        request.getfixturevalue("replaying")
    monkeypatch.setattr(graphs, "PATIENCE", 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    network = fast.accelerate(with_statistics(timm.create_model("test_resnet")).train(not frozen).to(DEVICE), True)
    x = torch.randn(4, 3, 32, 32).to(DEVICE)
    passes = []
    for is_replayed in (False, True):
        network.zero_grad()
        output = network(x if x.is_cuda else x.as_subclass(OnACard))
        output.square().sum().backward()
        assert fast.is_replayed(network) == is_replayed
        gradients = {name: parameter.grad.clone() for name, parameter in network.named_parameters()}
        passes.append({"output": output.detach().as_subclass(torch.Tensor), **gradients})
    assert_same_tensors(*passes)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_capture_does_not_double_the_reserved_memory():
    network = fast.accelerate(timm.create_model("resnet18").to(DEVICE), False)
    x = torch.randn(64, 3, 224, 224, device=DEVICE)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    peaks = []
    for _ in range(graphs.PATIENCE + 2):
        network(x).sum().backward()
        peaks.append(torch.cuda.max_memory_reserved())
    assert fast.is_replayed(network)
    assert peaks[-1] < 1.75 * peaks[graphs.PATIENCE - 1]


def test_steps_on_this_device_in_either_precision_follow_plain_ones():
    """With a GPU, this is the test of the real graphs."""

    def use(net):
        for _ in range(graphs.PATIENCE + 3):
            net.zero_grad()
            output = net(inputs(device=DEVICE))
            output.square().sum().backward()
        assert output.dtype == torch.float32
        return output

    for bf16, tolerance in ((False, 1e-3), (True, 0.2)):
        network = small(frozen=True).to(DEVICE)
        assert_alike(network, use, bf16, rtol=tolerance, atol=tolerance)
        assert fast.is_replayed(network) == (DEVICE.type == "cuda")


@pytest.mark.parametrize("frozen", [False, True])
def test_every_algorithm_of_domainbed_gets_the_same_gradients(domainbed, replaying, monkeypatch, frozen):
    """In double precision, and past the steps at which some change their ways."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self, *args: self)  # TRM and others call it
    monkeypatch.setattr(nn.Module, "cuda", lambda self, *args: self)
    original = torch.optim.Adam.step
    seen = []
    replayed = set()

    def step(self, *args):
        seen.extend(p.grad.clone() for group in self.param_groups for p in group["params"] if p.grad is not None)
        return original(self, *args)

    def resnet(self, shape, hparams):
        nn.Module.__init__(self)
        self.network = small()
        self.n_outputs = 6
        self.hparams = hparams
        self.network[0] = nn.Conv2d(shape[0], 4, 3)
        self.dropout = nn.Dropout(0.1)
        self.activation = nn.Identity()
        self.train()

    def by_row(self, logits, y):  # Fishr's own needs a BackPACK and a torch as old as DomainBed's pins
        losses = nn.functional.cross_entropy(logits, y, reduction="none")
        weights = dict(self.classifier.named_parameters())
        rows = [torch.autograd.grad(loss, list(weights.values()), create_graph=True) for loss in losses]
        return {name: torch.stack(column).flatten(1) for name, column in zip(weights, zip(*rows))}

    monkeypatch.setattr(domainbed.algorithms.Fishr, "_get_grads", by_row)
    monkeypatch.setattr(torch.optim.Adam, "step", step)
    monkeypatch.setattr(domainbed.networks.ResNet, "__init__", resnet)
    names = [
        name for name in domainbed.algorithms.ALGORITHMS if not hasattr(getattr(domainbed.algorithms, name), "adapt")
    ]
    torch.set_default_dtype(torch.float64)
    try:
        for name in names:
            results = []
            before = Graph.replayed
            for is_fast in (False, True):
                hparams = domainbed.hparams_registry.default_hparams(name, "PACS")
                hparams |= {key: 2 for key in hparams if "iters" in key or key in ("linear_steps", "d_steps_per_g")}
                hparams |= {"fast": is_fast, "freeze_bn": frozen, "batch_size": 4, "mlp_width": 8}
                with seeded(0):
                    algorithm = domainbed.algorithms.get_algorithm_class(name)((3, 224, 224), 2, 3, hparams)
                    for _ in range(4):
                        algorithm.update([(inputs(4), torch.arange(4) % 2) for _ in range(3)])
                results.append(dict(enumerate([*seen, *algorithm.state_dict().values()])))
                seen.clear()
            try:
                assert_same_tensors(*results, rtol=1e-5, atol=1e-7)
            except AssertionError as error:
                raise AssertionError(name) from error
            if Graph.replayed > before:
                replayed.add(name)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(names) > 30 and set(names) - replayed == {"ARM"}  # whose backbone's input needs a gradient


def test_a_copy_is_freed_as_soon_as_it_is_dropped():
    network = fast.accelerate(small(), False)
    dropped = weakref.ref(copy.deepcopy(network))
    assert dropped() is None and network(inputs()).shape == (5, 6)
