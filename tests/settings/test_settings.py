import numpy as np
import pytest
from helpers import ALGORITHMS, UNMENDED

from domainbed_daerm import DAERM, DaermError
from domainbed_daerm.networks.stepper import rate_factor
from domainbed_daerm.settings.declared import Settings


def test_defaults_are_the_papers():
    s = Settings.read(DAERM.default_hparams(pretrained=True))
    assert (s.proto_steps, s.proto_domains, s.proto_batch_size, s.proto_support_frac) == (1000, 4, 32, 0.5)
    assert (s.proto_lr, s.proto_weight_decay, s.proto_points, s.bottleneck_dim, s.mmd_gamma) == (
        1e-6,
        1e-5,
        200,
        1024,
        1,
    )
    assert not (s.proto_gain or s.proto_redraw or s.virtual_domains or s.weight_average or s.proto_on_inputs)


@pytest.mark.parametrize(
    "name, value",
    [
        *[("proto_steps", v) for v in (-1, 2.5, "10", True, None, 10**400)],
        *[("proto_lr", v) for v in (0, float("nan"), float("inf"), [1])],
        ("proto_support_frac", 1),
        ("proto_mixup", "false"),
        ("optimizer", "lars"),
        ("backbone", ""),
    ],
)
def test_bad_values_name_the_setting(name, value):
    with pytest.raises(DaermError, match=f"{name} must be"):
        Settings.read({name: value})


@pytest.mark.parametrize(
    "typo, meant",
    [
        ("proto_step", "proto_steps"),
        ("Proto-LR", "proto_lr"),
        ("backbon", "backbone"),
        ("bottleneck_dims", "bottleneck_dim"),
        ("prototype_points", "proto_points"),
    ],
)
def test_typos_get_the_right_name(typo, meant):
    with pytest.raises(DaermError, match=f"Did you mean '{meant}'"):
        DAERM((8,), 2, 2, {typo: 1})


def test_numpy_scalars_become_plain():
    settings = Settings.read({"resnet_dropout": np.float64(0.1), "batch_size": np.int64(9), "proto_steps": 1e3})
    assert [(type(v), v) for v in (settings.resnet_dropout, settings.batch_size, settings.proto_steps)] == [
        (float, 0.1),
        (int, 9),
        (int, 1000),
    ]


def test_every_key_of_domainbed_passes(domainbed):
    for algorithm in domainbed.algorithms.ALGORITHMS:
        hparams = domainbed.hparams_registry.random_hparams(algorithm, "PACS", 1)
        assert DAERM((2,), 2, 2, hparams).settings.lr == hparams["lr"]


def test_schedules():
    def rates(**hparams):
        return [rate_factor(Settings.read(hparams), step, 6) for step in range(6)]

    assert rates(lr_schedule="step") == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert rates(lr_schedule="cosine", warmup_frac=0.34) == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)


def test_the_defaults_for_small_networks_leave_the_baselines_and_the_papers_method_alone():
    for name, pretrained in (("ERM", False), ("MMD", False), ("CORAL", False), ("DAERM", True), ("DACORAL", True)):
        assert ALGORITHMS[name].default_hparams(pretrained).items() >= UNMENDED.items()
