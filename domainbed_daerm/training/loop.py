"""The built-in loop, and the journal in which it keeps what it makes."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..algorithm.base import Algorithm, main_steps
from ..algorithm.first_phase import Driver, PretrainingCheckpoints
from ..core.devices import choose_device, read_back
from ..core.errors import option
from ..core.progress import progress, say
from ..core.ranks import current_ranks
from ..core.seeding import seeded
from ..data.columns import as_json
from ..data.feed import Feed
from ..data.inputs import typical_size
from ..data.standardizing import described_transform
from ..networks.choice import described_network
from ..settings.job import ACCURACY, BALANCED, METRICS, Metric, flatters, metric_of_job, metrics_to_show
from ..storage.models import SUPPORT_KEY, StoredModel, predicting_part
from ..variants.erm import ERM
from ..variants.rehearsing import fit_calibrator
from .checkpoint_scores import CheckpointScorer
from .preparation import Prepared

# What a run has logged so far, and where the loop puts what it makes.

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


# The built-in loop: pretrain, train, evaluate, and keep the model that validation picks. It touches no file.


class Loop:
    """One training, from the first phase to the last record.

    Parameters
    ----------
    prepared : Prepared
        The data, the splits and the settings.
    journal : Journal
        It gets the selected model and the records, and may hold an unfinished run to go on from.
    quiet : bool
        Whether to print nothing.
    """

    def __init__(self, prepared: Prepared, journal: Journal, quiet: bool = False) -> None:
        device = choose_device(prepared.job.device)
        self.prepared = prepared
        self.journal = journal
        self.talks = current_ranks().is_first and not quiet
        self.domains = [prepared.splits.ins[env] for env in prepared.splits.train]
        self.feed = Feed([domain.inputs for domain in self.domains], device, prepared.workers)
        self.input_size = typical_size(self.feed.sources)
        dataset = prepared.dataset
        with seeded(prepared.job.seed):
            algorithm = prepared.kind(dataset.input_shape, len(dataset.classes), len(self.domains), prepared.hparams)
        assert isinstance(algorithm, ERM)  # every algorithm derives from it
        self.algorithm = algorithm.to(device)
        self.log = Log()

    def run(self) -> Log:
        """Train to the end."""
        self.log = self.journal.restore(self.algorithm)
        if self.algorithm.overrides("make_backbone"):
            self._say(f"{self.algorithm.name} builds a backbone of its own.")
        else:
            self._say(described_network(self.algorithm.input_shape, self.algorithm.settings))
        if self.prepared.dataset.transform:
            self._say(described_transform(self.prepared.dataset.transform))
        self._start()
        self.journal.restore_optimizers(self.algorithm)
        self._train()
        return self.log

    def _start(self) -> None:
        driver = Driver(
            inputs=self.feed,
            read_labels=lambda: [domain.labels for domain in self.domains],
            total_steps=self.prepared.steps,
            cache_label=self.journal.cache_label,
            checkpoints=self.journal,
            waits_each_step=False,
            say=self._say,
        )
        self.algorithm.status.input_size = self.input_size
        was_pretrained = self.algorithm.status.pretrained
        self.algorithm.start(driver)
        if self.algorithm.settings.calibrate == "auto" and not was_pretrained:
            self._rehearse(driver)
        logged = self.algorithm.status.pretraining
        if logged and not was_pretrained:
            self._say(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")
            self.log.note(logged)
            self.journal.save(self.algorithm, self.log)

    def _rehearse(self, driver: Driver) -> None:
        algorithm = self.algorithm
        assert algorithm.calibrator is not None
        balanced = algorithm.settings.class_balanced or self.prepared.job.metric != ACCURACY.name
        steps = algorithm.settings.rehearsal_steps
        fit_calibrator(algorithm.calibrator, algorithm.untrained_twin, driver, steps, algorithm.status.seed, balanced)

    def _train(self) -> None:
        algorithm = self.algorithm
        total_steps = self.prepared.steps
        labelled = dataclasses.replace(self.feed, labels=[domain.labels for domain in self.domains])
        steps = main_steps(algorithm, labelled, total_steps)
        score = CheckpointScorer(algorithm, self.prepared.splits, self.feed, self.prepared.job.metric)

        self._say(f"Training {algorithm.name} on {len(self.domains)} domains, for {total_steps} steps.")
        # The losses stay on the device between checkpoints, since reading them would make the host wait.
        unread_losses = []
        began = time.monotonic()
        for losses in progress(steps, "Training", total=total_steps, initial=algorithm.status.steps, show=self.talks):
            step = losses.step
            unread_losses.append(losses.logged)
            is_checkpoint = step % self.prepared.checkpoint_freq == 0 or step == total_steps - 1
            if not is_checkpoint and not self.journal.is_save_due():
                continue
            self._note(unread_losses, began)
            if is_checkpoint:
                self._record(step, score())
            else:
                self.journal.save(algorithm, self.log)
            unread_losses = []
            began = time.monotonic()

    def _note(self, losses: list[dict[str, Tensor]], began: float) -> None:
        first_step = self.algorithm.status.steps - len(losses)
        values_by_step = read_back(losses, first_step, "lr")
        step_time = (time.monotonic() - began) / len(losses)
        for values in values_by_step:
            self.log.note({**values, "step_time": step_time})

    def _record(self, step: int, scores: dict[str, float | None]) -> None:
        means = self.log.take_means()
        record: Record = {
            "step": step,
            "epoch": step / self.prepared.steps_per_epoch,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30 if self.feed.device.type == "cuda" else 0.0,
            **means,
            **scores,
            SUPPORT_KEY: self._support_sizes(),
            "hparams": self.algorithm.all_hparams(),
            "args": self.prepared.args(),
        }
        self.log.records.append(record)

        losses = [name for name in means if not name.startswith(("proto_", "step_"))]
        metrics = metrics_to_show(METRICS[self.prepared.job.metric], record["imbalance"])
        keys = [f"{group}_{metric.ending}" for metric in metrics for group in ("val", "test")]
        shown = [f"{name} {record[name]:.4f}" for name in (*losses, *keys) if record.get(name) is not None]
        if self.journal.shows_records:
            self._say(f"step {step}: {', '.join(shown)}")

        if self.log.best is record and self.journal.wants_model:
            self.journal.keep_best(self._stored_model(), record)
        self.journal.save(self.algorithm, self.log)
        self.journal.publish(self.log)

    def _support_sizes(self) -> list[int]:
        algorithm = self.algorithm
        if not algorithm.reads_support and not algorithm.overrides("adapt"):
            return []
        splits = self.prepared.splits
        held_out = sorted(splits.validation + splits.test)
        return [min(len(splits.outs[env]), algorithm.settings.proto_points) for env in held_out]

    def _stored_model(self) -> StoredModel:
        dataset = self.prepared.dataset
        return StoredModel(
            algorithm=self.algorithm.name,
            input_shape=dataset.input_shape,
            classes=dataset.classes,
            domains=[domain.name for domain in self.domains],
            preprocessing=dataclasses.asdict(dataset.preprocessing) if dataset.preprocessing else None,
            settings=self.algorithm.all_hparams(),
            tensors=predicting_part(self.algorithm.state_dict()),
            input_size=self.input_size,
            transform=as_json(dataset.transform),
            labels=dataset.classes if dataset.has_text_labels else None,
        )

    def _say(self, message: str) -> None:
        if self.talks:
            say(message)


# What is said of a training when it ends.


def outcome_in_words(best: Record) -> str:
    """The selected step and its scores, from its record."""
    chosen = metric_of_job(best["args"])
    lines = [f"Selected step {best['step']}: {_scores_in_words(best, chosen)}."]
    # A record that an earlier release made, before the run was resumed, has the accuracy alone.
    if flatters(chosen, best.get("imbalance", 1)):
        lines.append(f"The classes are far from even, so the accuracy may mislead: {_scores_in_words(best, BALANCED)}.")
        lines.append(
            f"To select the checkpoint by that, pass {option('metric', 'balanced')}, "
            f"or else {option('metric', 'auroc')}."
        )
    return "\n".join(lines)


def _scores_in_words(record: Record, metric: Metric) -> str:
    scores = {"validation": record[f"val_{metric.ending}"], "test": record.get(f"test_{metric.ending}")}
    return ", ".join(f"{group} {metric.words} {score:.1%}" for group, score in scores.items() if score is not None)
