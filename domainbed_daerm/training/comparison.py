"""The runs of `daerm compare`, each in a folder of its own."""

import json
import os
import shutil
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, option, warn
from ..core.progress import note, progress
from ..data.identity import Identity, differ, weights_digest
from ..launchers.commands import MEDIUM_JOB, Command, Needs, memory_with_backbone, pretraining_key
from ..launchers.launching import launch
from ..networks.choice import DEFAULT_BACKBONE
from ..settings.declared import DECLARED, data_settings
from ..settings.job import Job
from ..storage import comparisons
from ..storage.files import write_text
from ..storage.provenance import read_provenance
from ..storage.upgrades import is_of_earlier_release, keeps_no_digests
from ..variants.registry import find_algorithm
from .holding_out import PEERS, Fold, Plan, peer_record
from .preparation import prepare_on
from .runs import RunFolder, differences, prepare_for_jobs, train, weights_in_words

# The data, weights and settings of a comparison's runs: those that were made, and those that would be made now.


@dataclass(frozen=True)
class Makeup:
    """What one algorithm's runs are made from. `settings` has the value of every setting, given or not."""

    identity: Identity
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, data: str | None, settings: Mapping[str, Any]) -> "Makeup":
        """The makeup of a run that would start now, on the data with this digest."""
        identity = Identity(data, weights_digest(data_settings(settings)))
        return cls(identity, json.loads(json.dumps(settings)))

    @classmethod
    def of_run(cls, run: Path) -> "Makeup | None":
        """The makeup of the run in this folder, or None if it has left nothing that would be used again."""
        folder = RunFolder(run)
        is_done = (run / "done").exists()
        if not is_done and not folder.has_checkpoint():
            return None
        provenance = read_provenance(run)
        settings = provenance["settings"] or (folder.recorded_settings() if is_done else folder.began_with())
        return cls(Identity(**provenance["identity"]), settings or {})

    def other_settings(self, now: "Makeup") -> dict[str, Any]:
        """This makeup's values of the settings that have another one `now`."""
        # A setting of ours that is missing came later than the run. Others then differ too, if that matters.
        names = [name for name in now.settings if name in self.settings or name not in DECLARED]
        if self.identity.weights and now.identity.weights:  # the digests tell, wherever the files lie
            names = [name for name in names if name not in ("backbone_weights", "backbone_config")]
        if not (self.settings.get("backbone_config") and now.settings.get("backbone_config")):
            names = [name for name in names if name != "backbone_config"]  # it is looked up unless it is given
        return {name: self.settings.get(name) for name in names if self.settings.get(name) != now.settings[name]}

    def with_settings_of(self, now: "Makeup", names: Collection[str]) -> "Makeup":
        """This makeup, as if it had had the values of `now` for these settings."""
        return Makeup(self.identity, {**self.settings, **{name: now.settings[name] for name in names}})

    def differences(self, now: "Makeup", algorithm: str) -> list[str]:
        """All that has changed since a run of `algorithm` was made from this makeup, in words."""
        changed = []
        if differ(self.identity.data, now.identity.data):
            changed.append("the data")
        if differ(self.identity.weights, now.identity.weights):
            changed.append(weights_in_words(now.settings))
        for name, value in self.other_settings(now).items():
            changed.append(f"{algorithm}'s {name} (then {json.dumps(value)}, now {json.dumps(now.settings[name])})")
        return changed


# The runs of `daerm compare`, each in a folder of its own.


class Comparison:
    """Carries out a plan in a folder."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan = plan
        self.prepared = plan.prepared
        self.folder = folder
        self._group_names = comparisons.group_names(plan.groups, plan.dataset.names)

    def jobs(self) -> list[Job]:
        """Every run of an algorithm."""
        return [
            Job.read(vars(fold.job) | {"algorithm": algorithm, "output_dir": str(self._run_folder(algorithm, fold))})
            for fold in self.plan.folds()
            for algorithm in self.plan.algorithms
        ]

    def run_folders(self) -> list[Path]:
        """Those of the algorithms and of the peers."""
        methods = [*self.plan.algorithms, *self.plan.peers]
        return [self._run_folder(method, fold) for fold in self.plan.folds() for method in methods]

    def _run_folder(self, method: str, fold: Fold) -> Path:
        first = fold.group[0]
        return comparisons.run_folder(self.folder.absolute(), method, fold.trial, first, self._group_names[first])

    def claim_folder(self, overwrite: bool) -> None:
        """Note what the runs are made from. Raise if the folder holds runs that were made from something else."""
        if overwrite:
            self._discard_runs()
        stored = {} if overwrite else comparisons.read_description(self.folder)
        description = self.prepared.description() | {"groups": self.plan.groups}
        del description["data"]  # the data may have moved, and its digest stands for it
        del description["algorithm"]  # a later command may add algorithms
        # Each algorithm resolves these in its own way, so its runs are checked for them.
        del description["hparams"]
        del description["weights_digest"]
        if stored:
            self._refuse(differences(stored, description, self.prepared))

        self._refuse(self._differences_of_runs())
        comparisons.write_description(self.folder, description)
        if any(is_of_earlier_release(then.settings) for _, then in self._made_runs()):
            note(
                f"An earlier release made runs of this comparison, with its defaults. For today's, "
                f"pass {option('overwrite', True)}."
            )
        if keeps_no_digests(stored) and (self.prepared.dataset.is_split or self.prepared.identity.weights):
            warn(
                f"The release that began {self.folder} took no digest of test rows or of weights. "
                f"If you have changed either since, its runs are stale: pass {option('overwrite', True)}."
            )

    def run(self, launcher: str) -> None:
        """Carry out the runs that have not finished, with the launcher "parallel", "slurm" or "local"."""
        jobs = self.jobs()
        left = _unfinished(jobs)
        print(f"{len(jobs)} runs, of which {len(jobs) - len(left)} are finished.", flush=True)
        if launcher == "local":
            for job in left:
                train(job)
        else:
            os.environ.setdefault("DAERM_SLURM_WAIT", "true")
            launch(launcher, [self.command_for(job) for job in left], preload=prepare_for_jobs)
        left = _unfinished(jobs)
        if left:
            raise DaermError(f"{len(left)} runs have not finished. Repeat this command when they have.")
        # A file may have been replaced while the runs were under way.
        self._refuse(self._differences_of_runs())
        self._run_peers()

    def _run_peers(self) -> None:
        """They take seconds, so they run here."""
        for fold in progress(self.plan.folds(), "Peers", show=bool(self.plan.peers)):
            left = [peer for peer in self.plan.peers if not (self._run_folder(peer, fold) / "done").exists()]
            if not left:
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # the baseline's job has given them
                prepared = prepare_on(self.plan.dataset, fold.job)
            for peer in left:
                folder = self._run_folder(peer, fold)
                write_text(folder / "results.jsonl", json.dumps(peer_record(peer, prepared), sort_keys=True) + "\n")
                write_text(folder / "done", "done")

    def command_for(self, job: Job) -> Command:
        """The shell command of one run, with what it needs."""
        dataset = self.prepared.dataset
        kind = find_algorithm(job.algorithm)
        is_pretrained = kind.is_pretrained_on(dataset.input_shape, job.hparams)
        hparams = kind.default_hparams(is_pretrained) | job.hparams

        training_domains = len(dataset.domains) - len(job.test_envs)
        domains_per_step = min(hparams["domains_per_step"] or training_domains, training_domains)
        rows_per_step = int(hparams["batch_size"] * domains_per_step)
        memory = MEDIUM_JOB  # the run also holds its data
        if is_pretrained:
            backbone = hparams["backbone"] or DEFAULT_BACKBONE
            memory = memory_with_backbone(backbone, rows_per_step, dataset.input_shape[-1])
        is_adaptive = kind.name != kind.baseline
        pretraining = pretraining_key(hparams, [job.trial_seed, job.test_envs]) if is_adaptive else None

        return Command(job.line(), Needs(memory, rows_per_step, pretraining, wants_gpu=job.device != "cpu"))

    def _makeup(self, algorithm: str) -> Makeup:
        return Makeup.of(self.prepared.identity.data, self.prepared.hparams_of(algorithm))

    def _made_runs(self) -> list[tuple[str, Makeup]]:
        """The algorithm and the makeup of each run that has left results or a checkpoint."""
        runs = comparisons.runs_in(self.folder).items()
        makeups = [(algorithm, Makeup.of_run(run)) for run, algorithm in runs if algorithm not in PEERS]
        return [(algorithm, makeup) for algorithm, makeup in makeups if makeup is not None]

    def _differences_of_runs(self) -> list[str]:
        """All in which the runs in the folder differ from those that would be made now, in words.

        An earlier release's other defaults do not count while no run is to be added beside its own.
        """
        makeups = {algorithm: self._makeup(algorithm) for algorithm in self.plan.algorithms}
        is_complete = not _unfinished(self.jobs())
        changed = []
        for algorithm, then in self._made_runs():
            if algorithm not in makeups:
                continue
            now = makeups[algorithm]
            if is_complete and is_of_earlier_release(then.settings):
                then = then.with_settings_of(now, DECLARED.keys() - self.prepared.job.hparams.keys())
            changed += then.differences(now, algorithm)
        return list(dict.fromkeys(changed))

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise DaermError(
                f"{self.folder} holds runs that differ in {', '.join(changed)}. "
                f"Choose another {option('output_dir')}, or pass {option('overwrite', True)}."
            )

    def _discard_runs(self) -> None:
        """Those of other algorithms and trials go too, or a report would pool them with the new ones."""
        if (self.folder / comparisons.NAME).exists():
            for run in comparisons.runs_in(self.folder):
                shutil.rmtree(run)


def _unfinished(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not Path(job.output_dir, "done").exists()]
