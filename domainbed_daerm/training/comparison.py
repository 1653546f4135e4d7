"""The runs of `daerm compare`: every algorithm, in every trial, with each group of domains held out in turn."""

import dataclasses
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import DaermError, few, warn
from ..core.progress import note
from ..core.ranks import ALONE
from ..data.checks.task import act_on, held_out_findings
from ..data.names import TRAIN
from ..data.sources import Checking, open_dataset
from ..data.splits import Splits
from ..launchers.commands import Command
from ..launchers.launching import launch
from ..launchers.needs import MEDIUM_JOB, Needs, memory_with_backbone, pretraining_key
from ..method.algorithms.registry import find_algorithm
from ..networks.choice import DEFAULT_BACKBONE
from ..settings.declared import DECLARED, data_settings
from ..settings.job import Job
from ..settings.reading import Reading
from ..storage import comparisons
from ..storage.upgrades.runs import keeps_no_digests
from ..storage.upgrades.settings import is_of_earlier_release
from .preparation import Prepared, prepare
from .recipes import Recipe
from .run_folder import differences
from .runs import train


@dataclass(frozen=True)
class Comparison:
    """A comparison whose data and settings have been checked.

    Attributes
    ----------
    prepared
        What all runs share: the data, and the job with the comparison's folder as its `output_dir`.
    algorithms
        ERM, and then those that are compared with it.
    groups
        The domains on which one run is scored, by their index.
    untrainable
        The domains that have no train rows. Every run holds them out, and they are scored as one group.
    """

    prepared: Prepared
    algorithms: list[str]
    trials: int
    groups: list[list[int]]
    untrainable: list[int]

    @classmethod
    def plan(cls, shared: Job, algorithms: list[str], trials: int, most_groups: int) -> "Comparison":
        """Open the data and deal its domains into groups. Bad data and settings stop here, and not in every run."""
        names = [find_algorithm(name).name for name in dict.fromkeys(["ERM", *algorithms])]
        shared = dataclasses.replace(shared, algorithm=names[-1])
        prepared = _prepared_for_checks(shared)
        dataset = prepared.dataset
        if len(dataset.domains) < 2 or most_groups < 2:
            raise DaermError(
                "A comparison needs two domains or more, and as many --groups: one to hold out, one to train on."
            )

        trainable = prepared.splits.train
        untrainable = prepared.splits.test
        groups = []
        if len(trainable) > 1:
            groups += [trainable[first::most_groups] for first in range(min(len(trainable), most_groups))]
        if untrainable:
            groups.append(untrainable)
            shown = few([dataset.names[env] for env in untrainable])
            note(f"There are no train rows in {shown}, so no run trains there. One run of each trial is scored there.")

        comparison = cls(prepared, names, trials, groups, untrainable)
        for group in groups:
            splits = Splits.of(dataset, [], comparison.held_out_with(group), shared.holdout_fraction, 0)
            findings = held_out_findings(dataset, splits)
            act_on([(stops, message) for stops, message in findings if stops], dataset.reading)
        return comparison

    @property
    def folder(self) -> Path:
        """The folder that holds a subfolder for each run."""
        return Path(self.prepared.job.output_dir)

    def held_out_with(self, group: list[int]) -> list[int]:
        """All domains that the run of this group does not train on."""
        return sorted({*group, *self.untrainable})

    def jobs(self) -> list[Job]:
        """Every run. The algorithms of one trial and group share their seed and their splits, so they can be paired."""
        jobs = []
        for trial in range(self.trials):
            for group in self.groups:
                for algorithm in self.algorithms:
                    job = dataclasses.replace(
                        self.prepared.job,
                        output_dir=str(self.folder.absolute() / f"{algorithm}-trial{trial}-group{group[0]}"),
                        algorithm=algorithm,
                        test_envs=_by_index(self.held_out_with(group)),
                        seed=1000 * trial + group[0],
                        trial_seed=trial,
                    )
                    jobs.append(job)
        return jobs

    def claim_folder(self, overwrite: bool) -> None:
        """Note what the runs are made from. Raise if the folder holds runs that were made from something else."""
        if overwrite:
            self._discard_runs()
        stored = {} if overwrite else comparisons.read_description(self.folder)
        description = self.prepared.description() | {"groups": self.groups}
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
            note("An earlier release made runs of this comparison, with its defaults. For today's, pass --overwrite.")
        if keeps_no_digests(stored) and (self.prepared.dataset.is_split or self.prepared.identity.weights):
            warn(
                f"The release that began {self.folder} took no digest of test rows or of weights. "
                "If you have changed either since, its runs are stale: pass --overwrite."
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
            launch(launcher, [self.command_for(job) for job in left])
        left = _unfinished(jobs)
        if left:
            raise DaermError(f"{len(left)} runs have not finished. Repeat this command when they have.")
        # A file may have been replaced while the runs were under way.
        self._refuse(self._differences_of_runs())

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

        line = shlex.join(["python", *job.words(), "--output_dir", job.output_dir])
        return Command(line, Needs(memory, rows_per_step, pretraining, wants_gpu=job.device != "cpu"))

    def _recipe(self, algorithm: str) -> Recipe:
        return Recipe.of(self.prepared.identity.data, self.prepared.hparams_of(algorithm))

    def _made_runs(self) -> list[tuple[str, Recipe]]:
        """The algorithm and the recipe of each run that has left results or a checkpoint."""
        recipes = [(algorithm, Recipe.of_run(run)) for run, algorithm in comparisons.runs_in(self.folder).items()]
        return [(algorithm, recipe) for algorithm, recipe in recipes if recipe is not None]

    def _differences_of_runs(self) -> list[str]:
        """All in which the runs in the folder differ from those that would be made now, in words.

        An earlier release's other defaults do not count while no run is to be added beside its own.
        """
        recipes = {algorithm: self._recipe(algorithm) for algorithm in self.algorithms}
        is_complete = not _unfinished(self.jobs())
        changed = []
        for algorithm, then in self._made_runs():
            if algorithm not in recipes:
                continue
            now = recipes[algorithm]
            if is_complete and is_of_earlier_release(then.settings):
                then = then.with_settings_of(now, DECLARED.keys() - self.prepared.job.hparams.keys())
            changed += then.differences(now, algorithm)
        return list(dict.fromkeys(changed))

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise DaermError(
                f"{self.folder} holds runs that differ in {', '.join(changed)}. "
                "Choose another --output_dir, or pass --overwrite."
            )

    def _discard_runs(self) -> None:
        """Those of other algorithms and trials go too, or a report would pool them with the new ones."""
        if (self.folder / comparisons.NAME).exists():
            for run in comparisons.runs_in(self.folder):
                shutil.rmtree(run)


def _prepared_for_checks(shared: Job) -> Prepared:
    """The shared job with every domain trained on that can be, and the others as its test domains."""
    job = dataclasses.replace(shared, device="cpu")  # the GPU is left to the runs
    try:
        prepared = prepare(job, ALONE, None)
    except DaermError:
        # Such domains are rare, so the data is opened again only after a refusal.
        untrainable = _domains_without_train_rows(job)
        if not untrainable:
            raise
        job = dataclasses.replace(job, test_envs=_by_index(untrainable))
        prepared = prepare(job, ALONE, None, quiet=True)
    return dataclasses.replace(prepared, job=dataclasses.replace(job, device=shared.device))


def _domains_without_train_rows(job: Job) -> list[int]:
    settings = data_settings(find_algorithm(job.algorithm).stated_defaults(True) | job.hparams)
    checking = Checking(skip_unreadable=True) if job.skip_unreadable else None
    dataset = open_dataset(job.data, settings, Reading.among(vars(job)), checking, job.holdout_fraction)
    domains = dataset.domains
    untrainable = [
        env for env, domain in enumerate(domains) if domain.splits is not None and TRAIN not in domain.splits
    ]
    if len(untrainable) == len(domains):
        raise DaermError("No domain has train rows, so there is nothing to train on. Check the data's splits.")
    return untrainable


def _by_index(envs: list[int]) -> list[str | int]:
    return [f"index:{env}" for env in envs]


def _unfinished(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if not Path(job.output_dir, "done").exists()]
