"""Which tables a report has, and in which order."""

from dataclasses import replace

from .fixed_splits import fixed_split_tables, has_fixed_split
from .gaps import gaps_table
from .results import accuracy_table, averages_table, gain_table, uneven_tables, winners_table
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


def marks_table(sweep: Sweep) -> Table:
    """The reason for each mark."""
    return Table("Why results are marked *", ["Mark", "Reason"], [["*", reason] for reason in sweep.doubts])


def _tables_by(method: Method, sweep: Sweep) -> list[Table]:
    records = sweep.records
    selected = select(records, method)
    tables = []
    if not selected.empty:
        for dataset in sorted(set(records["dataset"])):
            tables.append(accuracy_table(records, selected, dataset, method.title))
            tables += uneven_tables(records, selected, dataset, method.title)
        tables.append(averages_table(records, selected, method.title))
        tables.append(gain_table(selected, method.title))
        tables.append(winners_table(records, selected, method.title))
    tables.append(gaps_table(sweep, selected, method))
    return tables
