"""What a run has logged so far, and where the loop puts what it makes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ..algorithm.base import Algorithm
from ..algorithm.first_phase import PretrainingCheckpoints
from ..settings.metrics import metric_of_job
from ..storage.models import StoredModel

Record = dict[str, Any]  # one line of DomainBed's results.jsonl


@dataclass
class Log:
    """The records of a run's checkpoints, and each step's values since the last of them."""

    records: list[Record] = field(default_factory=list)
    pending: dict[str, list[float]] = field(default_factory=dict)

    def note(self, values: dict[str, float]) -> None:
        """Add one step's values."""
        for name, value in values.items():
            self.pending.setdefault(name, []).append(value)

    def take_means(self) -> dict[str, float]:
        """The mean of each value since the last call."""
        means = {name: sum(values) / len(values) for name, values in self.pending.items()}
        self.pending = {}
        return means

    @property
    def best(self) -> Record:
        """The record that validation selects. Of equals it is the earliest, as in DomainBed."""
        metric = metric_of_job(self.records[0]["args"])
        return max(self.records, key=lambda record: record[f"val_{metric.ending}"])


class Journal(PretrainingCheckpoints):
    """Keeps the selected model in memory, and nothing else. `FolderJournal` keeps a run that can be resumed."""

    wants_model = True
    shows_records = False  # whether the loop prints a line for each
    cache_label: str | None = None  # set by a journal whose run may use the pretraining cache

    def __init__(self) -> None:
        self.best_model: StoredModel | None = None

    def restore(self, algorithm: Algorithm) -> Log:
        """Give the algorithm any state that was saved, and return the log that goes with it."""
        return Log()

    def restore_optimizers(self, algorithm: Algorithm) -> None:
        """The rest of `restore`, for when the algorithm has been started."""

    def is_save_due(self) -> bool:
        """Whether `save` should be called now, though no record is due."""
        return False

    def save(self, algorithm: Algorithm, log: Log) -> None:
        """Keep what is needed to go on from here."""

    def keep_best(self, model: StoredModel, record: Record) -> None:
        """Keep the model that is the best so far. Its tensors are the live ones, which the next step changes."""
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in model.tensors.items()}
        self.best_model = dataclasses.replace(model, tensors=copies)

    def publish(self, log: Log) -> None:
        """Show the records to others."""
