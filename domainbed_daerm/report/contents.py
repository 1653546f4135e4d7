"""Which tables a report has, and in which order."""

from collections import defaultdict
from dataclasses import replace

import pandas as pd

from ..core.errors import DaermError, choices_hint
from .fixed_splits import fixed_split_tables, has_fixed_split
from .gains import gain_table, sees_test_inputs
from .gaps import gaps_table
from .pruned import span
from .results import accuracy_table, averages_table, uneven_tables, winners_table
from .selection import METHODS, Method, select
from .sweep import Sweep
from .tables import Table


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
