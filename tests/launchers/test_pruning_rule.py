"""The rule of DAERM_PRUNE, on records that the tests make up."""

import copy
import importlib
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from domainbed_daerm.launchers.halving import (
    SELECTIONS,
    Findings,
    Halving,
    Schedule,
    SweepJob,
    best_score,
    rounds_for,
    schedule_of,
    survivors,
)
from domainbed_daerm.plugin.sweeps import resolved_hparams
from domainbed_daerm.variants.erm import WeightAverage

PACS = Schedule(5001, 300)
HELD_OUT = [envs for size in (1, 2) for envs in itertools.combinations(range(4), size)]


def random_sweep(seed, draws=20):
    """The records of each job of one trial on four domains."""
    rng = np.random.default_rng(seed)
    sweep = {}
    for envs, draw in itertools.product(HELD_OUT, range(draws)):
        job = SweepJob(f"{envs}-{draw}", "PACS", "ERM", 0, envs, draw, PACS)
        sweep[job] = []
        for step in range(0, 1501, 300):
            scores = {f"env{env}_{split}_acc": rng.random() for env in range(4) for split in ("in", "out")}
            sweep[job].append({"step": step, "args": {"test_envs": list(envs)}, **scores})
    return sweep


def halved(sweep, selection):
    """The finished Halving, and the probes of each round."""
    rounds = []

    def find(probes):
        rounds.append(probes)
        return Findings({probe: [r for r in sweep[probe.job] if r["step"] <= probe.step] for probe in probes})

    halving = Halving(sweep, selection)
    halving.run(find)
    return halving, rounds


def share_of_steps(rounds, draws, steps):
    entrants = [draws, *(places for _, places in rounds)]
    lengths = [*(step + 1 for step, _ in rounds), steps]
    return np.dot(entrants, lengths) / (draws * steps)


@pytest.mark.parametrize(
    "schedule, draws, expected",
    [
        (PACS, 20, [(300, 4), (1200, 1)]),
        (PACS, 50, [(300, 10), (1200, 3)]),
        (Schedule(1001, 100), 20, [(100, 4), (200, 1)]),
        (PACS, 19, [(600, 3)]),
        (PACS, 5, [(600, 3)]),
        (PACS, 3, []),
        (Schedule(301, 300), 20, []),
        (Schedule(5001, 100, lag=1.5), 20, [(500, 4), (1800, 1)]),
        (Schedule(5001, 300, change_step=500), 20, [(900, 4), (1800, 1)]),
    ],
)
def test_rounds_are_later_or_gentler_where_early_scores_mislead(schedule, draws, expected):
    assert rounds_for([schedule] * draws) == expected


@pytest.mark.parametrize("schedule", [PACS, Schedule(5001, 100), Schedule(1001, 100), Schedule(15001, 1000, lag=1.25)])
def test_twenty_draws_take_at_most_a_fifth_of_the_steps(schedule):
    assert share_of_steps(rounds_for([schedule] * 20), 20, schedule.steps) <= 0.2


@given(st.integers(1, 60), st.integers(1, 6000), st.integers(1, 500), st.floats(0, 0.99), st.floats(1, 2))
def test_rounds_fall_on_checkpoints_after_the_change_and_never_cost_more(draws, steps, frequency, change, lag):
    schedule = Schedule(steps, frequency, int(change * steps), lag)
    rounds = rounds_for([schedule] * draws)
    bounds = [schedule.change_step, *(step for step, _ in rounds), steps]
    assert all(earlier < later for earlier, later in itertools.pairwise(bounds))
    assert all(step % frequency == 0 and places >= 1 for step, places in rounds)
    assert share_of_steps(rounds, draws, steps) <= 1


def test_no_draw_is_ranked_before_the_last_has_started_its_penalty():
    early = [Schedule(5001, 300, change_step=10)] * 19
    assert rounds_for([*early, Schedule(5001, 300, change_step=1300)]) == [(1500, 4), (2400, 1)]
    assert rounds_for([*early, Schedule(5001, 300, change_step=4500)]) == []


def test_of_equal_draws_the_last_goes_on():
    assert survivors(dict.fromkeys(range(5), 1.0), 2) == [4, 3]


def test_schedules_follow_the_settings_of_every_algorithm(domainbed):
    def schedule(algorithm, steps=5001, given="{}"):
        flags = {"algorithm": algorithm, "dataset": "PACS", "hparams": given}
        return schedule_of(algorithm, resolved_hparams(flags, {}), json.loads(given), steps, 300)

    schedules = {algorithm: schedule(algorithm) for algorithm in domainbed.algorithms.ALGORITHMS}
    changes = {name: each.change_step for name, each in schedules.items() if each.change_step}
    at_500 = dict.fromkeys(["IRM", "VREx", "IB_ERM", "IB_IRM"], 500)
    assert changes == at_500 | {"ERMPlusPlus": 600, "TRM": 200, "Fishr": 1500, "RDM": 1500, "EQRM": 2500}
    assert {name for name, each in schedules.items() if each.lag > 1} == {"DAERMPlus", "DAMatch"}
    assert schedule("IRM", steps=400).change_step == 0
    for algorithm, expected in [("IRM", 900), ("ERM", 0)]:
        assert schedule(algorithm, given='{"irm_penalty_anneal_iters": 900}').change_step == expected
    assert schedule_of("Mine", {"my_anneal_iters": 70}, (), 5001, 300).change_step == 70


def test_erm_plus_plus_is_ranked_only_once_domainbed_averages_it(domainbed):
    average = importlib.import_module("domainbed.lib.misc").ErmPlusPlusMovingAvg(torch.nn.Linear(1, 1))
    assert schedule_of("ERMPlusPlus", {}, (), 5001, 300).change_step == average.sma_start_iter


@pytest.mark.parametrize("power", [0, 1, 3])
def test_the_lag_is_that_of_the_real_average(power):
    network = torch.nn.Linear(1, 1)
    average = WeightAverage(network, power)
    for step in range(300):
        torch.nn.init.constant_(network.weight, step)
        average.update(network, step)
    lag = schedule_of("DAERM", {"weight_average": True, "average_power": power}, (), 300, 1).lag
    assert average.network.weight.item() == pytest.approx(300 / lag, rel=0.01)


def test_scores_are_those_of_domainbeds_selection_methods(domainbed):
    selection = importlib.import_module("domainbed.model_selection")
    query = importlib.import_module("domainbed.lib.query").Q
    sweep = random_sweep(0, draws=1)
    for env in range(4):
        single = [record for job in sweep if job.test_envs == (env,) for record in sweep[job]]
        pairs = [record for job in sweep if len(job.test_envs) == 2 and env in job.test_envs for record in sweep[job]]
        theirs = selection.IIDAccuracySelectionMethod.run_acc(query(single))
        assert best_score([single], env, "training-domain") == theirs["val_acc"]
        theirs = selection.LeaveOneOutSelectionMethod.run_acc(query(single + pairs))
        assert (
            best_score(
                [sweep[job] for job in sweep if len(job.test_envs) == 2 and env in job.test_envs], env, "leave-one-out"
            )
            == theirs["val_acc"]
        )


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("env", range(4))
def test_a_cell_never_depends_on_its_test_domain(selection, env):
    """New scores on that domain change the other cells, and so which jobs of two domains run. This cell stays."""
    sweep = random_sweep(env)
    altered = copy.deepcopy(sweep)
    for record in itertools.chain(*altered.values()):
        for split in ("in", "out"):
            record[f"env{env}_{split}_acc"] = 1 - record[f"env{env}_{split}_acc"]
    before, after = ({c.test_env: c.contenders for c in halved(each, selection)[0].cells} for each in (sweep, altered))
    assert before[env] == after[env]
    assert before != after


def test_a_job_of_two_domains_runs_once_and_goes_on_if_either_cell_needs_it():
    sweep = random_sweep(0)
    halving, (first, second) = halved(sweep, "leave-one-out")
    assert sorted(probe.job.name for probe in first) == sorted(job.name for job in sweep if len(job.test_envs) == 2)
    assert len(second) == len(set(second)) < 4 * 4 * 3
    winners = {cell.test_env: cell.contenders for cell in halving.cells}
    needed = {job for job in sweep if any(winners[env] == [job.draw] for env in job.test_envs)}
    assert halving.chosen() == needed
    assert halving.stopped() == set(sweep) - needed
