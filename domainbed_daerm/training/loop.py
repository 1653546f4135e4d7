"""The built-in loop: pretrain, train, evaluate, and keep the model that validation picks."""

import dataclasses
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..method.algorithms import ALGORITHMS, DAERM, Observer
from ..method.errors import DaermError
from ..method.pretraining import Pretraining
from ..method.progress import progress
from ..method.sampling import prefetch, seeded
from ..method.settings import Settings
from ..storage.cache import PretrainingCache
from ..storage.models import write_model
from ..storage.tensors import prefixed, under
from .batches import Batches
from .distributed import Team, team_for
from .evaluation import Evaluator
from .job import Job
from .preparation import Prepared, prepare
from .run_folder import RunFolder


def train(job: Job, quiet: bool = False) -> dict[str, Any] | None:
    """Run or continue `job`. The first process returns the record of the selected step."""
    folder = RunFolder(Path(job.output_dir).expanduser(), job.save_every)
    if not job.overwrite:
        folder.refuse_results()
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    try:
        with team_for(job.device) as team:
            prepared = prepare(job, team)
            run = Run(prepared, team, folder, quiet)
            team.on_first(lambda: folder.claim({**job.identity(), "the data": prepared.fingerprint()}, job.overwrite))
            best = run.to_the_end()
            return best if team.rank == 0 else None
    finally:
        folder.release()


@dataclass
class Log:
    """`pending` holds each step's values since the last record."""

    records: list[dict[str, Any]] = field(default_factory=list)
    pending: dict[str, list[float]] = field(default_factory=dict)

    def best(self) -> dict[str, Any]:
        return max(self.records, key=lambda record: record["val_acc"])  # the earliest of equals, as in DomainBed


class Run(Observer):
    def __init__(self, prepared: Prepared, team: Team, folder: RunFolder, quiet: bool) -> None:
        self.team, self.folder, self.log = team, folder, Log()
        self.writes, self.talks = team.rank == 0, team.rank == 0 and not quiet
        self._build(prepared)

    def _build(self, prepared: Prepared) -> None:
        self.prepared, dataset, splits = prepared, prepared.dataset, prepared.splits
        self.hparams, self.args = dataclasses.asdict(prepared.settings), prepared.args()
        with seeded(prepared.job.seed):
            kind = ALGORITHMS[prepared.job.algorithm]
            self.algorithm = kind(dataset.input_shape, len(dataset.classes), len(splits.train), self.hparams)
        self.algorithm.ranks, self.algorithm.total_steps = self.team, prepared.steps
        self.algorithm.to(self.team.device)
        self.domains = [splits.ins[env] for env in splits.train]

    def to_the_end(self) -> dict[str, Any]:
        self._restore()
        if isinstance(self.algorithm, DAERM):
            self._pretrain(self.algorithm)
        self._train()
        if self.writes:
            self.folder.publish(self.log.records, self.log.best()["step"])
            self.folder.finish(None if self.prepared.job.skip_model_save else self.log.best()["step"])
        return self.log.best()

    def _restore(self) -> None:
        tensors, about = self.folder.load()
        if self.team.on_first(lambda: bool(about)) != bool(about):
            raise DaermError(
                f"Not every process sees the checkpoint in {self.folder.path}. Use a folder that all nodes share."
            )
        self._unfinished_pretraining = (tensors, about) if "history" in about else None
        if "log" in about:
            self.log = Log(**about["log"])
            # Were the defaults others when the run began, it goes on with those: one run is one recipe.
            if self.log.records and (began := Settings.read(self.log.records[0]["hparams"])) != self.prepared.settings:
                self._build(dataclasses.replace(self.prepared, settings=began))
            self.algorithm.load_state_dict(under("algorithm.", tensors))
            self.algorithm.stepper.restore(under("optimizer.", tensors))
            self._say(f"Resuming at step {self.algorithm.status.steps}.")

    def _pretrain(self, algorithm: DAERM) -> None:
        if not algorithm.status.pretrained:
            sources = [domain.inputs for domain in self.domains]
            digests = self.team.on_first(lambda: [source.digest() for source in sources])
            # The processes of a team would have to agree on every hit; their run is the only one anyway.
            alone = self.team.size == 1 and not self.prepared.is_unchecked
            cache = PretrainingCache(
                f"{self.args['dataset']}, trial {self.args['trial_seed']}, test_envs {self.args['test_envs']}"
            )
            algorithm.pretrain(sources, self.prepared.workers, cache if alone else None, self, digests)
            if logged := algorithm.status.pretraining:
                self._say(f"Pretraining: loss {logged['proto_loss']:.4f}, domain accuracy {logged['proto_acc']:.3f}")
                self.log.pending = {name: [value] for name, value in logged.items()}
                self._save()
        algorithm.encoder.embedding.cpu()

    def before_pretraining(self, pretraining: Pretraining) -> None:
        if self._unfinished_pretraining is not None:
            tensors, about = self._unfinished_pretraining
            pretraining.stepper.module.load_state_dict(under("embedding.", tensors))
            pretraining.stepper.restore(under("optimizer.", tensors))
            pretraining.history, self._unfinished_pretraining = about["history"], None
            self._say(f"Resuming pretraining at step {len(pretraining.history)}.")

    def after_pretraining_step(self, pretraining: Pretraining) -> None:
        if self.writes and self.folder.is_save_due():
            stepper = pretraining.stepper
            tensors = prefixed("embedding.", stepper.module.state_dict()) | prefixed("optimizer.", stepper.state())
            self.folder.save(tensors, {"history": pretraining.history})

    def _train(self) -> None:
        prepared, algorithm, team = self.prepared, self.algorithm, self.team
        evaluate = Evaluator(algorithm, prepared.splits, team, prepared.workers)
        steps = range(algorithm.status.steps, prepared.steps)
        batches = prefetch(
            Batches(self.domains, prepared.settings, algorithm.status.seed, team), steps, prepared.workers
        )
        self._say(f"Training {algorithm.name} on {len(self.domains)} domains, for {prepared.steps} steps.")
        algorithm.train()
        began = time.monotonic()
        for batch in progress(batches, "Training", total=steps.stop, initial=steps.start, show=self.talks):
            step = algorithm.status.steps
            with seeded(algorithm.status.seed + step * team.size + team.rank, team.device):  # for dropout
                values = algorithm.step(batch.blend(batch.x.to(team.device)), batch.labels.to(team.device), batch.plan)
            for name, value in {**values, "step_time": time.monotonic() - began}.items():
                self.log.pending.setdefault(name, []).append(value)
            if step % prepared.checkpoint_freq == 0 or step == prepared.steps - 1:
                self._record(step, evaluate())
            elif self.folder.is_save_due():
                self._save()
            began = time.monotonic()

    def _record(self, step: int, scores: dict[str, float]) -> None:
        means = {name: sum(values) / len(values) for name, values in self.log.pending.items()}
        memory = torch.cuda.max_memory_allocated() / 2**30 if self.team.device.type == "cuda" else 0.0
        place = {"step": step, "epoch": step / self.prepared.steps_per_epoch, "mem_gb": memory}
        record = {**place, **means, **scores, "hparams": self.hparams, "args": self.args}
        self.log = Log([*self.log.records, record])
        shown = [f"{name} {record[name]:.4f}" for name in ("loss", "penalty", "val_acc", "test_acc") if name in record]
        self._say(f"step {step}: {', '.join(shown)}")
        if not self.writes:
            return
        if self.log.best() is record and not self.prepared.job.skip_model_save:
            dataset = self.prepared.dataset
            preprocessing = dataset.preprocessing and dataclasses.asdict(dataset.preprocessing)
            about = {
                "classes": dataset.classes,
                "preprocessing": preprocessing,
                "step": step,
                "val_acc": record["val_acc"],
            }
            write_model(
                self.folder.candidate(step), self.algorithm, {**about, "domains": [d.name for d in self.domains]}
            )
        self._save()
        self.folder.publish(self.log.records, self.log.best()["step"])

    def _save(self) -> None:
        if self.writes:
            moments = self.algorithm.stepper.state() if self.algorithm.status.steps else {}
            tensors = prefixed("algorithm.", self.algorithm.state_dict()) | prefixed("optimizer.", moments)
            self.folder.save(tensors, {"log": dataclasses.asdict(self.log)})

    def _say(self, message: str) -> None:
        if self.talks:
            tqdm.write(message)
            sys.stdout.flush()
