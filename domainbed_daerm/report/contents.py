"""Which tables a report has, and what it concludes."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from ..core.errors import DaermError, choices_hint, few
from ..settings.job import ACCURACY, AUROC, BALANCED
from ..storage.pruning import Entry
from .pruned import span
from .results import (
    accuracy_flatters,
    accuracy_table,
    averages_table,
    fixed_split_tables,
    gain_table,
    has_fixed_split,
    sees_test_inputs,
    uneven_tables,
    winners_table,
)
from .runs import Run, domain_names, has_auroc
from .selection import METHODS, TRAINING_DOMAIN, Gain, Method, differences, metric_in, rescored, select
from .sweep import JobKey, Sweep
from .tables import Table, render

# Which tables a report has, and in which order.


def build(sweep: Sweep, methods: list[str]) -> list[Table]:
    """All tables that have rows. `methods` are keys of METHODS. Those that pruning has spoilt are left out."""
    tables = fixed_split_tables(sweep.records)
    if not all(has_fixed_split(run) for run in sweep.jobs if run.records):
        for name in sweep.pruning.supported(methods):
            method = METHODS[name]
            tables += _tables_by(replace(method, title=method.title + sweep.pruning.mark), sweep)
    tables.append(sweep.pruning.table())
    tables.append(marks_table(sweep))
    return [table for table in tables if table.rows]


def only(tables: list[Table], wanted: str) -> Table:
    """The first table of this kind, or the first of the accuracies of the dataset with this name."""
    for table in tables:
        is_of_dataset = table.kind == "accuracy" and table.title.startswith(f"{wanted}, ")
        if is_of_dataset or table.kind == wanted:
            return replace(table, is_detail=False)
    kinds = dict.fromkeys(
        table.title.partition(", ")[0] if table.kind == "accuracy" else table.kind for table in tables
    )
    raise DaermError(f"This report has no table {wanted!r}. {choices_hint(wanted, filter(None, kinds))}")


def marks_table(sweep: Sweep) -> Table:
    """The reason for each mark."""
    return Table("Why results are marked *", ["Mark", "Reason"], [["*", reason] for reason in sweep.doubts])


def _tables_by(method: Method, sweep: Sweep) -> list[Table]:
    records = sweep.records
    selected = select(records, method)
    tables = []
    if not selected.empty:
        for dataset in sorted(set(records["dataset"])):
            on_dataset = selected[selected["dataset"] == dataset]
            tables.append(_with_protocol(accuracy_table(records, selected, dataset, method.title), sweep, on_dataset))
            tables += uneven_tables(records, selected, dataset, method.title)
        tables.append(_with_protocol(averages_table(records, selected, method.title), sweep, selected))
        tables.append(_with_protocol(gain_table(selected, method.title, sweep.controls), sweep, selected))
        tables.append(winners_table(records, selected, method.title))
    tables.append(gaps_table(sweep, selected, method))
    return tables


def _with_protocol(table: Table, sweep: Sweep, selected: pd.DataFrame) -> Table:
    """With what a reviewer asks in its legend: the size of the search, and who saw inputs of the test domain."""
    if selected.empty:
        return table
    searches = [sweep.searches[row] for row in set(zip(selected["dataset"], selected["algorithm"]))]
    draws = span(len(search.draws) for search in searches)
    trials = span(len(search.trials) for search in searches)
    sentences = [table.legend, f"Draws of the hyperparameters: {draws}. Trials: {trials}."]
    if sweep.pruning.selections:
        sentences.append("Weak draws were stopped early, by successive halving.")

    rows_by_size = defaultdict(list)
    for label, chosen in selected.groupby("algorithm"):
        sizes = [run.support_sizes[env] for run, env in zip(chosen["run"], chosen["env"]) if env in run.support_sizes]
        if sizes:
            rows_by_size[span(sizes)].append(label)
        elif any(map(sees_test_inputs, chosen["run"])):
            rows_by_size["some"].append(label)  # an earlier release did not record how many
    for size, labels in rows_by_size.items():
        sentences.append(f"{', '.join(labels)} saw {size} unlabelled inputs of the test domain, which are not scored.")
    return replace(table, legend=" ".join(sentences))


# Why a cell is empty, or rests on fewer jobs than its neighbours.

_MOST_LISTED = 6


def gaps_table(sweep: Sweep, selected: pd.DataFrame, method: Method) -> Table:
    """A cell is expected to have every trial and draw that occurs anywhere on its dataset."""
    rows: list[list[str]] = []
    for dataset in sorted({job.dataset for job in sweep.jobs.values()}):
        jobs = {run: job for run, job in sweep.jobs.items() if job.dataset == dataset}
        if not any(run.records for run in jobs):
            example = next(iter(jobs))
            rows.append([dataset, "all", "all", "empty", f"No job wrote a record: {example.name} {example.fate()}"])
            continue
        if all(has_fixed_split(run) for run in jobs):
            continue
        names = domain_names(sweep.records, dataset)
        if method.needs_pairs and not any(run.is_pair for run in jobs):
            rows.append([dataset, "all", "all", "empty", _why_no_pairs(list(jobs), len(names))])
        else:
            held_back = {job: entry for job, entry in sweep.held_back.items() if job.dataset == dataset}
            rows += _gaps_in_cells(jobs, held_back, names, selected[selected["dataset"] == dataset], method)
    header = ["Dataset", "Algorithm", "Test domain", "Cell", "Reason and missing jobs"]
    return Table(f"Empty and incomplete cells, by {method.title}", header, rows)


def _why_no_pairs(runs: list[Run], domain_count: int) -> str:
    if domain_count < 3:
        return "Needs three domains or more: one to test on, one to validate on, and one to train on."
    if any(run.is_from_domainbed for run in runs):
        return "Needs the jobs with two test domains. Launch the sweep without --single_test_envs or DAERM_PRUNE."
    return "Needs a run for each pair of test domains, as DomainBed's sweep makes them."


def _gaps_in_cells(
    jobs: dict[Run, JobKey], held_back: dict[JobKey, Entry], names: list[str], selected: pd.DataFrame, method: Method
) -> Iterator[list[str]]:
    """The table's rows for one dataset."""
    finished = {job for run, job in jobs.items() if run.is_done and run.records and not run.validation_envs}
    stopped = {job for job, entry in held_back.items() if entry.state == "stopped"}
    failures = {job: f"its probe failed with {entry.error}" for job, entry in held_back.items() if entry.error}
    failures |= {job: f"{run.name} {run.fate()}" for run, job in jobs.items() if not run.is_done}
    filled = set(zip(selected["algorithm"], selected["env"]))
    dataset = next(iter(jobs.values())).dataset
    trials = sorted({job.trial for job in [*jobs.values(), *held_back]})
    draws = sorted({job.draw for job in [*jobs.values(), *held_back]})
    # `daerm compare` may hold out several domains in the run that it scores on one of them.
    held_out_with = {env: run.held_out for run in jobs for env in run.scored_envs}

    for algorithm in sorted({job.algorithm for job in jobs.values()}):
        for env, name in enumerate(names):
            if method.needs_pairs:
                held_out = [tuple(sorted({env, second})) for second in range(len(names))]
            else:
                held_out = [held_out_with.get(env, (env,))]
            grid = itertools.product(trials, draws, held_out)
            needed = [JobKey(dataset, algorithm, trial, test_envs, draw) for trial, draw, test_envs in grid]
            missing = [job for job in needed if job not in finished and job not in stopped]
            has_result = (algorithm, env) in filled
            if missing:
                state = "incomplete" if has_result else "empty"
                yield [dataset, algorithm, name, state, _describe(missing, len(needed), failures)]
            elif not has_result and next(iter(jobs)).metric == AUROC:
                yield [dataset, algorithm, name, "empty", "The rows that score it or select for it have one class."]
            elif not has_result:
                yield [dataset, algorithm, name, "empty", "Its jobs share no step, or repeat one."]


def _describe(missing: list[JobKey], needed: int, failures: dict[JobKey, str]) -> str:
    failed_first = sorted(missing, key=lambda job: job not in failures)  # those with an error say more
    listed = []
    for job in failed_first[:_MOST_LISTED]:
        fate = failures.get(job, "not run")
        listed.append(f"trial_seed {job.trial}, hparams_seed {job.draw}, test_envs {list(job.test_envs)} ({fate})")
    if len(missing) > _MOST_LISTED:
        listed.append(f"and {len(missing) - _MOST_LISTED} more")
    return f"{len(missing)} of {needed} jobs are missing: {'; '.join(listed)}"


# A comparison's tables, and the sentence that says whether its gain is beyond noise.

_MOST_COLUMNS = 16


def summary_tables(sweep: Sweep, selected: pd.DataFrame) -> list[Table]:
    """The accuracies, the gains and the reasons for any marks. `selected` is by training-domain validation."""
    method = TRAINING_DOMAIN.title
    tables = []
    for dataset in sorted(set(selected["dataset"])):
        tables.append(accuracy_table(sweep.records, selected, dataset, method))
        tables += uneven_tables(sweep.records, selected, dataset, method)
    tables += [gain_table(selected, method, sweep.controls), marks_table(sweep)]
    return [table for table in tables if table.rows]


def conclusion(sweep: Sweep, selected: pd.DataFrame) -> str:
    """Those tables as text, and then the `verdict`."""
    tables = summary_tables(sweep, selected)
    lines = [
        render([_without_domains(table) if len(table.header) > _MOST_COLUMNS else table for table in tables], "text")
    ]
    lines += verdict(selected)
    if metric_in(sweep.records) == AUROC:
        lines += _domains_without_auroc(sweep)
    return "\n".join(lines)


def verdict(selected: pd.DataFrame) -> list[str]:
    """A sentence on each algorithm that has a baseline, and one on the best peer."""
    lines = _sentences(selected)
    if accuracy_flatters(selected):
        lines.append("The classes are far from even, so the accuracy may mislead. With the same checkpoints:")
        lines += _sentences(rescored(selected, BALANCED))
        lines.append("To select and to judge by that, set the metric to balanced, or else to auroc.")
    return lines


def _without_domains(table: Table) -> Table:
    legend = f"{table.legend} `daerm report` has each domain."
    rows = [[row[0], row[-1]] for row in table.rows]
    return dataclasses.replace(table, header=[table.header[0], table.header[-1]], rows=rows, legend=legend)


def _domains_without_auroc(sweep: Sweep) -> list[str]:
    names = set()
    for run in sweep.jobs:
        names |= {run.args["env_names"][env] for env in run.scored_envs if not has_auroc(run.records[0], env)}
    return [f"The rows scored in {few(names)} have one class, so they have no AUROC and do not count."] if names else []


def _sentences(selected: pd.DataFrame) -> list[str]:
    is_peer = pd.Series([run.is_peer for run in selected["run"]], selected.index, dtype=bool)
    by_pair = differences(selected[~is_peer]).groupby(["dataset", "algorithm", "baseline"])
    sentences = [_sentence(algorithm, baseline, paired) for (_, algorithm, baseline), paired in by_pair]
    if not is_peer.any():
        return sentences

    best_peer, best_own = (selected[rows].groupby("algorithm")["test"].mean().idxmax() for rows in (is_peer, ~is_peer))
    paired = differences(selected.assign(baseline=best_peer))
    paired = paired[paired["algorithm"] == best_own]
    if Gain.of(paired).mean >= 0:
        return [*sentences, f"The best peer is {best_peer}. {_sentence(best_own, best_peer, paired)}"]
    return [*sentences, f"A peer wins. {_sentence(best_peer, best_own, paired.assign(gain=-paired['gain']))}"]


def _sentence(algorithm: str, baseline: str, paired: pd.DataFrame) -> str:
    gain = Gain.of(paired)
    by_domain = paired.groupby("env")["gain"].mean()
    side = "above" if gain.mean >= 0 else "below"
    metric = metric_in(paired)
    unit = "points" if metric == ACCURACY else f"points of {metric.words}"
    finding = (
        f"{algorithm} scores {abs(gain.mean):.1f} {unit} {side} {baseline} on unseen domains, "
        f"and is ahead on {(by_domain > 0).sum()} of {len(by_domain)}"
    )
    if gain.trials == 1:
        return f"{finding}; one trial cannot be told from noise, so more trials would be needed to be sure."
    if abs(gain.mean) > gain.margin:
        judgement = "beyond noise"
    else:
        judgement = "within the noise, so more trials would be needed to be sure"
    interval = f"{gain.mean - gain.margin:.1f} to {gain.mean + gain.margin:.1f}"
    return f"{finding}; that is {judgement} (95% interval {interval}, over {gain.basis})."
