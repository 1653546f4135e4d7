"""The built-in loop: prepare, train, evaluate, and keep the model that validation picks."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import torch

from ..core.devices import choose_device, read_back
from ..core.distributed import joined_ranks
from ..core.errors import DaermError
from ..core.progress import progress, say
from ..core.ranks import Ranks
from ..core.seeding import seeded
from ..data.feeding.feed import Feed
from ..data.inputs import typical_size
from ..method.pretraining import Pretraining
from ..method.steps import Sampler
from ..settings.job import Job
from ..storage.keeper import Keeper
from ..storage.models import StoredModel, predicting_part, write_model
from ..storage.provenance import write_provenance
from ..storage.tensors import prefixed, under
from .evaluation import Evaluator
from .preparation import Prepared, prepare
from .run_folder import RunFolder


def train(job: Job, quiet: bool = False) -> dict[str, Any] | None:
    """Run or continue `job`. The first process returns the record of the selected step."""
    folder, device = RunFolder(Path(job.output_dir).expanduser(), job.save_every), choose_device(job.device)
    if not job.overwrite:
        folder.refuse_results()
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    try:
        with joined_ranks(device) as ranks:
            prepared = prepare(job, ranks, None if job.overwrite else ranks.on_first(folder.began_with), quiet)
            run = Run(prepared, ranks, device, folder, quiet)
            ranks.on_first(lambda: folder.claim(prepared.identity(), job.overwrite))
            if ranks.rank == 0:
                torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks.size}"]
                write_provenance(folder.path, torchrun * (ranks.size > 1) + job.words(), device)
            best = run.to_the_end()
            return best if ranks.rank == 0 else None
    finally:
        folder.release()


class Run(Keeper):
    def __init__(self, prepared: Prepared, ranks: Ranks, device: torch.device, folder: RunFolder, quiet: bool) -> None:
        self.prepared, self.ranks, self.folder, self.args = prepared, ranks, folder, prepared.args()
        # Several ranks would have to agree on every hit of the cache; their run is the only one anyway.
        label = f"{self.args['dataset']}, trial {self.args['trial_seed']}, test_envs {self.args['test_envs']}"
        super().__init__(label if ranks.size == 1 and not prepared.is_unchecked else None)
        self.writes, self.talks = ranks.rank == 0, ranks.rank == 0 and not quiet
        dataset, self.domains = prepared.dataset, [prepared.splits.ins[env] for env in prepared.splits.train]
        with seeded(prepared.job.seed):
            algorithm = prepared.kind(dataset.input_shape, len(dataset.classes), len(self.domains), prepared.hparams)
        algorithm.ranks, algorithm.total_steps = ranks, prepared.steps
        self.algorithm, self.hparams = algorithm.to(device), algorithm.all_hparams()
        self.feed = Feed([domain.inputs for domain in self.domains], device, prepared.workers, ranks)
        self.algorithm.training_inputs = self.feed
        self.labelled = dataclasses.replace(self.feed, labels=[domain.labels for domain in self.domains])
        self.input_size = typical_size(self.feed.sources)
        self.records: list[dict[str, Any]] = []
        self.pending: dict[str, list[float]] = {}  # each step's values since the last record

    @property
    def best(self) -> dict[str, Any]:
        return max(self.records, key=lambda record: record["val_acc"])  # the earliest of equals, as in DomainBed

    def to_the_end(self) -> dict[str, Any]:
        self._restore()
        if not self.algorithm.status.pretrained:
            self.algorithm.prepare(self.labelled if self.algorithm.prepares_on_labels else self.feed, self)
            if logged := self.algorithm.status.pretraining:
                self._say(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")
                self.pending = {name: [value] for name, value in logged.items()}
                self._save()
        self._train()
        if self.writes:
            self.folder.publish(self.records, self.best["step"])
            self.folder.finish(None if self.prepared.job.skip_model_save else self.best["step"])
        return self.best

    def _restore(self) -> None:
        tensors, metadata = self.folder.load()
        if self.ranks.on_first(lambda: bool(metadata)) != bool(metadata):
            raise DaermError(f"Not every process sees the checkpoint in {self.folder.path}. Use a shared folder.")
        self._unfinished_pretraining = (tensors, metadata["history"]) if "history" in metadata else None
        if "log" in metadata:
            self.records, self.pending = metadata["log"]["records"], metadata["log"]["pending"]
            self.algorithm.load_state_dict(under("algorithm.", tensors))
            self.algorithm.stepper.restore(under("optimizer.", tensors))
            self._say(f"Resuming at step {self.algorithm.status.steps}.")

    def before_pretraining(self, pretraining: Pretraining) -> None:
        if self._unfinished_pretraining is not None:
            (tensors, pretraining.history), self._unfinished_pretraining = self._unfinished_pretraining, None
            pretraining.stepper.module.load_state_dict(under("embedding.", tensors))
            pretraining.stepper.restore(under("optimizer.", tensors))
            self._say(f"Resuming pretraining at step {len(pretraining.history)}.")

    def after_pretraining_step(self, pretraining: Pretraining) -> None:
        if self.writes and self.folder.is_save_due():
            pretraining.summary()
            stepper = pretraining.stepper
            tensors = prefixed("embedding.", stepper.module.state_dict()) | prefixed("optimizer.", stepper.state())
            self.folder.save(tensors, {"history": pretraining.history, "settings": self.hparams})

    def _train(self) -> None:
        prepared, algorithm, seed = self.prepared, self.algorithm, self.algorithm.status.seed
        evaluate = Evaluator(algorithm, prepared.splits, self.feed)
        steps = range(algorithm.status.steps, prepared.steps)
        batches = self.labelled.steps(Sampler(list(self.labelled.labels), algorithm.settings, seed), steps)
        self._say(f"Training {algorithm.name} on {len(self.domains)} domains, for {prepared.steps} steps.")
        algorithm.train()
        unread, began = [], time.monotonic()
        for batch in progress(batches, "Training", total=steps.stop, initial=steps.start, show=self.talks):
            step = algorithm.status.steps
            with batch.seeded(seed, step):
                unread.append(algorithm.step(batch))
            is_checkpoint = step % prepared.checkpoint_freq == 0 or step == prepared.steps - 1
            if is_checkpoint or self.folder.is_save_due():
                logged, seconds = read_back(unread, step + 1 - len(unread), "lr"), time.monotonic() - began
                for values in logged:
                    for name, value in {**values, "step_time": seconds / len(logged)}.items():
                        self.pending.setdefault(name, []).append(value)
                self._record(step, evaluate()) if is_checkpoint else self._save()
                unread, began = [], time.monotonic()

    def _record(self, step: int, scores: dict[str, float]) -> None:
        means = {name: sum(values) / len(values) for name, values in self.pending.items()}
        memory = torch.cuda.max_memory_allocated() / 2**30 if self.feed.device.type == "cuda" else 0.0
        place = {"step": step, "epoch": step / self.prepared.steps_per_epoch, "mem_gb": memory}
        record = {**place, **means, **scores, "hparams": self.hparams, "args": self.args}
        self.records, self.pending = [*self.records, record], {}
        shown = [k for k in (*means, "val_acc", "test_acc") if k in record and not k.startswith(("proto_", "step_"))]
        self._say(f"step {step}: {', '.join(f'{name} {record[name]:.4f}' for name in shown)}")
        if not self.writes:
            return
        if self.best is record and not self.prepared.job.skip_model_save:
            dataset, domains = self.prepared.dataset, [domain.name for domain in self.domains]
            preprocessing = dataclasses.asdict(dataset.preprocessing) if dataset.preprocessing else None
            described = self.algorithm.name, dataset.input_shape, dataset.classes, domains, preprocessing
            model = StoredModel(*described, self.hparams, predicting_part(self.algorithm.state_dict()), self.input_size)
            write_model(self.folder.candidate(step), model, step=step, val_acc=record["val_acc"])
        self._save()
        self.folder.publish(self.records, self.best["step"])

    def _save(self) -> None:
        if self.writes:
            moments = self.algorithm.stepper.state() if self.algorithm.status.steps else {}
            tensors = prefixed("algorithm.", self.algorithm.state_dict()) | prefixed("optimizer.", moments)
            log = {"records": self.records, "pending": self.pending}
            self.folder.save(tensors, {"log": log, "settings": self.hparams})

    def _say(self, message: str) -> None:
        if self.talks:
            say(message)
