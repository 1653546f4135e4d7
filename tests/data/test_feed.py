"""What crosses between the host and the device in a step."""

import collections

import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, DEVICE, TINY, flipping_domains, image_tree, prepared, save_npz
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.overrides import TorchFunctionMode

from domainbed_daerm.algorithm.steps import Sampler
from domainbed_daerm.core.devices import upload
from domainbed_daerm.data import feed as feed_module
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.data.inputs import TensorInputs
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.settings.declared import Settings

DOMAINS = flipping_domains([0, 1, 0, 1])
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__array__"}


class Crossings(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts["reads"] += function.__name__ in READS
        self.counts["uploads"] += function.__name__ == "to" and any(isinstance(a, torch.device) for a in args)
        self.counts["uploads"] += function.__name__ == "tensor"
        return function(*args, **(kwargs or {}))


@given(st.lists(arrays(st.sampled_from(["u1", "i4", "i8", "f4", "f8", "?"]), st.sampled_from([0, 3, (2, 0), (5, 13)]))))
def test_an_upload_keeps_every_array(parts):
    uploaded = upload({str(i): part for i, part in enumerate([np.arange(3), *parts])}, DEVICE)
    assert len({tensor.untyped_storage().data_ptr() for tensor in uploaded.values()}) == 1
    for part, tensor in zip(parts, list(uploaded.values())[1:], strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), part, strict=True)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_of_daerm_train_uploads_once_and_reads_nothing(daerm, tmp_path, monkeypatch, name):
    """Twelve more steps in each phase, between the same log lines."""
    monkeypatch.setenv("DAERM_CACHE", "0")
    data, counts = save_npz(tmp_path / "d.npz", DOMAINS), []
    for steps in (2, 3, 15):  # the first only fills caches
        with Crossings() as crossings:
            options = ["--steps", steps, "--hparams", TINY | {"proto_steps": steps}, "--overwrite", "--skip_model_save"]
            daerm("train", data, "--algorithm", name, *options, "--output_dir", tmp_path / "run")
        counts.append(crossings.counts)
    phases = 1 if name in (ALGORITHMS[name].baseline, "DAControl") else 2
    assert counts[2]["reads"] == counts[1]["reads"] > 0 and counts[2]["uploads"] - counts[1]["uploads"] == 12 * phases


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_domainbed_step_uploads_once_and_reads_once(name):
    algorithm = prepared(ALGORITHMS[name]((8,), 2, 4, TINY), [d.tensors[0] for d in DOMAINS], DEVICE)
    minibatches = [[t[:16].to(DEVICE) for t in domain.tensors] for domain in DOMAINS]
    algorithm.update(minibatches)
    with Crossings() as crossings:
        algorithm.update(minibatches)
    assert crossings.counts == {"reads": 1, "uploads": 1}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_runs_on_a_device_that_holds_no_values(name):
    """On `meta`, any read fails, even one inside torch, and so does mixing in a tensor that stayed on the host."""
    inputs = [domain.tensors[0] for domain in DOMAINS]
    algorithm = prepared(ALGORITHMS[name]((8,), 2, 4, TINY), inputs, waits_each_step=False).to("meta")
    labels = [domain.tensors[1].numpy() for domain in DOMAINS]
    feed = Feed([TensorInputs(domain.tensors[0]) for domain in DOMAINS], torch.device("meta"), labels=labels)
    for batch in feed.steps(Sampler(labels, algorithm.settings, 0), range(2)):
        assert algorithm.step(batch).total.is_meta


def test_images_cross_as_bytes_and_are_normalised_afterwards(tmp_path, monkeypatch):
    image_tree(tmp_path, side=70)
    domains, crossed = open_dataset(str(tmp_path), Settings(image_size=70)).domains, []
    monkeypatch.setattr(feed_module, "upload", lambda arrays, to: crossed.append(arrays["x"]) or upload(arrays, to))
    labels = [domain.labels for domain in domains]
    sampler = Sampler(labels, Settings(batch_size=2), 0)
    (batch,) = Feed([domain.inputs for domain in domains], DEVICE, labels=labels).steps(sampler, [4])
    plan, (mean, std) = sampler(4), torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert crossed[0].dtype == torch.uint8
    torch.testing.assert_close(batch.x.cpu(), (crossed[0] / 255 - mean) / std)
    torch.testing.assert_close(batch.x[4:].cpu(), domains[2].inputs.read(plan.indices[4:], plan.seeds[4:]))
    assert batch.labels[4:].tolist() == labels[2][plan.indices[4:]].tolist()
