import copy
import errno
import json
import os
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import ALGORITHMS, TINY, assert_same_tensors, flipping_domains, image_tree, records_of, save_npz
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm import DaermError
from domainbed_daerm.core.unpickling import read_torch_file
from domainbed_daerm.data.feed import Feed
from domainbed_daerm.data.text import read_config
from domainbed_daerm.settings.job import Job
from domainbed_daerm.storage.tensors import read_tensors
from domainbed_daerm.training import loop, runs


@pytest.fixture
def data(tmp_path):
    return save_npz(tmp_path / "flips.npz", flipping_domains([0, 1, 0, 1, 0]))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_both_drivers_reach_the_same_weights(stock_train, domainbed, data, tmp_path, monkeypatch, name):
    """The built-in loop gets DomainBed's first weights and its batches; splits and pretraining are each one's own."""
    monkeypatch.setenv("DAERM_CACHE", "0")
    kind, seen, ours = domainbed.algorithms.get_algorithm_class(name), [], []
    update = kind.update

    def recording(self, minibatches, unlabeled=None):
        seen.append((copy.deepcopy(self.state_dict()), minibatches))
        return update(self, minibatches, unlabeled)

    monkeypatch.setattr(kind, "update", recording)
    hparams = TINY | {"lr": 1e-3, "weight_decay": 0.01, "table_network": False}
    stock = stock_train(flipping_domains([0, 1, 0, 1, 0]), name, hparams, test_envs=[2], steps=4, trial_seed=1)

    def renamed(state):
        return (
            state
            if name.startswith("DA")
            else {f"network.{k}": v for k, v in state.items() if not k.startswith("network")}
        )

    to_the_end, draw = loop.Loop.run, Feed._load_step

    def from_their_start(run):
        assert not run.algorithm.load_state_dict(renamed(seen[0][0]), strict=False).unexpected_keys
        ours.append(run.algorithm)
        return to_the_end(run)

    def their_batch(feed, sampler, ranks, step):
        plan, arrays = draw(feed, sampler, ranks, step)
        if feed.labels:
            arrays["x"], arrays["labels"] = (torch.cat(column).cpu() for column in zip(*seen[step][1]))
        return plan, arrays

    monkeypatch.setattr(loop.Loop, "run", from_their_start)
    monkeypatch.setattr(Feed, "_load_step", their_batch)
    runs.train(
        Job(
            data=str(data),
            output_dir=str(tmp_path / "ours"),
            algorithm=name,
            test_envs=[2],
            steps=4,
            trial_seed=1,
            hparams=hparams,
        )
    )
    theirs, reached = renamed(read_torch_file(stock / "model.pkl")["model_dict"]), ours[0].state_dict()
    for state in (theirs, reached):
        state.pop("_extra_state", None)
    assert_same_tensors(theirs, reached, **({} if name.startswith("DA") else {"atol": 2e-5, "rtol": 0}))
    for a, b in zip(records_of(stock), records_of(tmp_path / "ours"), strict=True):
        numbers = {key: value for key, value in a.items() if key not in ("args", "hparams")}
        assert numbers == pytest.approx({key: b[key] for key in numbers}, abs=1e-4)


@pytest.mark.parametrize("inputs", ["vectors", "images"])
def test_a_stop_before_any_write_resumes_to_the_same_end(data, tmp_path, monkeypatch, inputs):
    monkeypatch.setenv("DAERM_CACHE", "0")
    hparams = TINY | {
        "proto_steps": 2,
        "mlp_dropout": 0.3,
        "lr_schedule": "cosine",
        "domains_per_step": 2,
        "weight_average": True,
    }
    if inputs == "images":  # convolutions keep their weights in another memory order than a checkpoint does
        image_tree(data := tmp_path / "images")
        hparams |= {"batch_size": 2, "proto_batch_size": 2, "image_size": 8}

    def train(folder, stop_at):
        writes, replace = [], os.replace

        def counted(*paths):
            writes.append(paths)
            if len(writes) == stop_at:
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(type(tmp_path), "replace", counted)
            runs.train(
                Job(
                    data=str(data),
                    output_dir=str(folder),
                    algorithm="DAMMD",
                    test_envs=[1],
                    steps=4,
                    checkpoint_freq=2,
                    hparams=hparams,
                    save_every=0,
                )
            )
        return len(writes)

    total = train(tmp_path / "whole", None)
    assert total > 10
    for stop_at in range(1, total + 1):
        folder = tmp_path / str(stop_at)
        train(folder, stop_at)
        assert not (folder / "done").exists()
        train(folder, None)
        assert records_of(folder) == records_of(tmp_path / "whole")
        assert_same_tensors(*(read_tensors(f / "model.safetensors", "model")[0] for f in (folder, tmp_path / "whole")))
        assert sorted(path.name for path in folder.iterdir()) == [
            "done",
            "model.safetensors",
            "provenance.json",
            "results.jsonl",
        ]


def test_runs_are_never_replaced_unasked(daerm, data, tmp_path, monkeypatch):
    command = ["train", data, "--algorithm", "ERM", "--steps", 2, "--output_dir", tmp_path / "run"]
    daerm(*command)
    before = (tmp_path / "run/results.jsonl").read_bytes()
    assert "finished run" in daerm(*command, code=2)
    assert "no domain" in daerm(*command, "--overwrite", "--test_envs", "nowhere", code=2)
    (tmp_path / "run/done").unlink()
    assert "another program's results" in daerm(*command, code=2)
    assert (tmp_path / "run/results.jsonl").read_bytes() == before

    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "finish", lambda *_: None)
        daerm(*command, "--overwrite")
    assert "differs in seed" in daerm(*command, "--seed", 1, code=2)
    save_npz(data, flipping_domains([0, 1, 0, 1, 0], seed=1))
    assert "differs in the data" in daerm(*command, code=2)


def test_validation_domains_epochs_and_a_config_file(daerm, data, tmp_path):
    (tmp_path / "job.toml").write_text(
        'train_envs = ["0-2"]\nval_envs = ["d3"]\nsteps = 999\n'
        '[hparams]\noptimizer = "sgd"\nbatch_size = 5\nproto_steps = 2\n'
    )
    flags = ["--epochs", 2, "--hparams", {"batch_size": 40, "domains_per_step": 2}]
    daerm("train", data, "--config", tmp_path / "job.toml", *flags, "--output_dir", tmp_path / "run")
    records = records_of(tmp_path / "run")
    assert [(r["step"], r["epoch"]) for r in records] == [(0, 0), (6, 1), (11, 11 / 6)]  # 480 inputs, 80 a step
    assert all((r["val_acc"], r["test_acc"]) == (r["env3_in_acc"], r["env4_in_acc"]) for r in records)
    assert read_tensors(tmp_path / "run/model.safetensors", "model")[1]["domains"] == ["d0", "d1", "d2"]
    best = max(records, key=lambda record: record["val_acc"])
    assert daerm("report", tmp_path / "run").splitlines()[2].split()[-2] == f"{100 * best['test_acc']:.1f}"


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--algorithm", "DA-ERM"], "Did you mean 'DAERM'"),
        (["--hparams", "{'lr': 1}"], "not valid JSON"),
        (["--hparams", {"learning": 1}], "Unknown setting"),
        (["--test_envs", "0-4"], "No domain is left"),
        (["--test_envs", 1, "--val_envs", 1], "both"),
        (["--train_envs", 0, "--test_envs", 1], "has no role"),
        (["--steps", 0], "an integer >= 1"),
        (["--holdout_fraction", 0.001], "splits empty"),
    ],
)
def test_bad_jobs_write_nothing(daerm, data, tmp_path, flags, message):
    assert message in daerm("train", data, *flags, "--output_dir", tmp_path / "run", code=2)
    assert not (tmp_path / "run").exists()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)
OPTIONS = st.dictionaries(
    st.sampled_from([*Job.__dataclass_fields__, "lr", "stepz"]),
    VALUES | st.dictionaries(st.sampled_from(["lr", "proto_dim", "optimizer", "bf16", "x"]), VALUES),
    max_size=2,
)


@pytest.mark.filterwarnings("ignore:.*not Unicode")
@given(
    OPTIONS.map(lambda options: json.dumps(options).encode()) | st.binary() | st.text('steps=1.[]"\n ').map(str.encode)
)
def test_any_config_gives_a_job_or_a_clear_error(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    with suppress(DaermError):
        options = {"data": "d", "output_dir": "o", **read_config(tmp_path / "config")}
        job = Job.read(options)
        assert all(getattr(job, name) == value for name, value in options.items())
        assert job.steps is None or (type(job.steps) is int and job.steps > 0)
        assert np.isfinite(job.holdout_fraction)


VALID_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "steps": st.integers(1, 10**6),
        "holdout_fraction": st.floats(0.01, 0.99),
        "algorithm": st.sampled_from(sorted(ALGORITHMS)),
        "test_envs": st.lists(st.integers(0, 9) | st.text("abc", min_size=1)),
        "overwrite": st.booleans(),
    },
)


@given(VALID_OPTIONS)
def test_every_valid_config_gives_its_job(tmp_path, options):
    (tmp_path / "config").write_text(json.dumps(options))
    assert Job.read({"data": "d", "output_dir": "o", **read_config(tmp_path / "config")}) == Job(
        data="d", output_dir="o", **options
    )


def test_a_resume_takes_another_spelling_of_its_data_but_not_other_images(daerm, tmp_path, monkeypatch):
    rows = image_tree(tmp_path / "data")
    options = ["--algorithm", "ERM", "--steps", 1, "--hparams", {"batch_size": 2}, "--output_dir", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "finish", lambda *_: None)
        daerm("train", tmp_path / "data", *options)
    picture = rows[0][0].read_bytes()
    rows[0][0].write_bytes(rows[1][0].read_bytes())
    assert "differs in the data" in daerm("train", tmp_path / "data", *options, code=2)
    rows[0][0].write_bytes(picture)
    assert "Resuming" in daerm("train", f"{tmp_path / 'data'}/", *options)


def test_a_stale_lock_without_flock_does_not_block(daerm, data, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.lock").write_text("1\nanother-node\n")
    assert "Selected" in daerm("train", data, "--steps", 1, "--hparams", TINY, "--output_dir", tmp_path / "run")


def test_repeated_flags_add_up(daerm, data, tmp_path):
    flags = ["--test_envs", 0, "--test_envs", 3, "--hparams", {"lr": 0.5}, "--hparams", {"batch_size": 3}]
    daerm("train", data, "--algorithm", "ERM", "--steps", 1, *flags, "--output_dir", tmp_path / "run")
    (record,) = records_of(tmp_path / "run")
    assert (record["args"]["test_envs"], record["hparams"]["lr"], record["hparams"]["batch_size"]) == ([0, 3], 0.5, 3)


def test_too_much_for_memory_or_for_mmd_names_the_settings(daerm, data, tmp_path, monkeypatch):
    command = ["train", data, "--steps", 1, "--overwrite", "--output_dir", tmp_path / "run", "--hparams"]
    assert "Lower batch_size" in daerm(*command, {"batch_size": 10**12}, code=2)
    assert "domains_per_step" in daerm(*command, TINY | {"batch_size": 1200}, "--algorithm", "DAMMD")
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "not enough memory" in daerm(*command, TINY, code=2)


@pytest.mark.parametrize("when", ["before the resume", "in the last step"])
def test_a_best_model_that_was_cut_short_is_never_published(daerm, data, tmp_path, monkeypatch, when):
    run = tmp_path / "run"
    command = ["train", data, "--algorithm", "ERM", "--steps", 4, "--hparams", TINY, "--output_dir", run]
    finish = runs.RunFolder.finish

    def cut_short(folder, step):
        best = folder.candidate(step)
        best.write_bytes(best.read_bytes()[:-100])
        if when == "before the resume":
            raise KeyboardInterrupt
        finish(folder, step)

    with monkeypatch.context() as patch:
        patch.setattr(runs.RunFolder, "finish", cut_short)
        daerm(*command, code=130 if when == "before the resume" else 2)
    assert "best model so far" in daerm(*command, code=2)
    assert (run / ".unfinished/checkpoint.safetensors").exists()
    assert not (run / "done").exists() and not (run / "model.safetensors").exists()
    daerm(*command, "--overwrite")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_an_export_to_a_full_disk_says_so(daerm, data, tmp_path, monkeypatch):
    daerm("train", data, "--algorithm", "ERM", "--steps", 1, "--hparams", TINY, "--output_dir", tmp_path / "run")
    np.savez(tmp_path / "site.npz", x=np.load(data)["x"][:50])
    opened = type(tmp_path).open

    def on_a_full_disk(path, mode="r", *args, **kwargs):
        return opened(type(path)("/dev/full") if "w" in mode and ".pt2" in path.name else path, mode, *args, **kwargs)

    monkeypatch.setattr(type(tmp_path), "open", on_a_full_disk)
    flags = ["--support", tmp_path / "site.npz", "--output", tmp_path / "site.pt2"]
    assert "No space left on device. Free space" in daerm("export", tmp_path / "run", *flags, code=2)
    assert not list(tmp_path.glob("*site.pt2*"))
