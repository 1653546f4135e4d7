"""The ablations of Dubey et al. (their section 5.3) on long-tailed domains, made from any labelled collection.

Table 3, accuracy against N and f, the domains per pretraining step, and a map of the prototypes. It resumes.
"""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import hardware
from matplotlib.figure import Figure
from runs import score, selected, train_missing
from sklearn.manifold import TSNE

from domainbed_daerm import DaermError, load
from domainbed_daerm.data.large_scale import PaperLongTail
from domainbed_daerm.data.names import SPLITS
from domainbed_daerm.data.readers.folders import read_class_tree
from domainbed_daerm.data.sources import open_dataset
from domainbed_daerm.data.text import write_csv
from domainbed_daerm.report.tables import Table, render
from domainbed_daerm.settings.declared import Settings
from domainbed_daerm.settings.job import Job
from domainbed_daerm.storage.files import replacing, write_text

METHODS = ("ERM", "MMD", "CORAL", "DAERM")
SOURCES = ("none", "random", "mean", "softmax", "prototype")
AS_PAPER = {"centred_scale": None, "proto_sketch": 0, "virtual_domains": 0, "proto_redraw": 0, "weight_average": False}
Point = tuple[str, str, Any, PaperLongTail, dict[str, Any]]  # experiment, algorithm, its x, the data and the settings


def points(base: PaperLongTail, args: argparse.Namespace) -> list[Point]:
    found: list[Point] = []
    for source in SOURCES:
        # Without the sketch that small networks get, the rows differ in their embedding alone.
        found.append(("Table 3", "DAERM", source, base, {"proto_source": source, "proto_sketch": 0}))
    found.append(("Table 3", "DAERM", "constant", base, {"proto_scale": 0, "proto_steps": 0}))
    found.append(("Table 3", "DAERM", "paper's model", base, AS_PAPER))
    found.append(("Table 3", "DAERM", "defaults", base, {}))
    for count in args.proto_domains:
        found.append(("domains per step", "DAERM", count, base, {} if count == 4 else {"proto_domains": count}))
    for name in METHODS:
        for count in sorted({base.domains, *args.curve_domains}):
            many = round(base.domains * base.images[0] / count)
            found.append(("N, with A fixed", name, count, dataclasses.replace(base, domains=count), {}))
            shared = dataclasses.replace(base, domains=count, images=(many, *base.images[1:]))
            found.append(("N, with N·A fixed", name, count, shared, {}))
        for share in sorted({base.tail_fraction, *args.curve_fractions}):
            found.append(("f", name, share, dataclasses.replace(base, tail_fraction=share), {}))
    return found


class Collection:
    """The labelled inputs from which every dataset is drawn. A features file's own domains are ignored."""

    def __init__(self, source: Path) -> None:
        self.x, self.paths = None, []
        if source.is_dir():
            self.paths, self.labels = zip(*read_class_tree(source))
        else:
            with np.load(source) as arrays:
                self.x, self.labels = arrays["x"], [str(label) for label in arrays["y"]]

    def write(self, recipe: PaperLongTail, stem: Path) -> Path:
        path = stem.with_name(stem.name + (".csv" if self.x is None else ".npz"))
        if not path.exists():
            parts = list(recipe.draw(self.labels))
            rows = np.concatenate([members for _, _, members in parts])
            domains, splits = (np.repeat([part[i] for part in parts], [len(p[2]) for p in parts]) for i in (0, 1))
            columns = np.array(self.labels)[rows], domains, np.array(SPLITS)[splits]
            if self.x is None:
                write_csv(path, ["path", "label", "domain", "split"], zip(np.array(self.paths)[rows], *columns))
            else:
                classes, y = np.unique(columns[0], return_inverse=True)
                names = [str(number) for number in range(domains.max() + 1)]
                about = {"version": 2, "classes": classes.tolist(), "domains": names, "preprocessing": None}
                metadata = json.dumps(about | {"has_repeats": True})
                with replacing(path) as scratch, scratch.open("wb") as file:
                    np.savez(file, x=self.x[rows], y=y, domain=domains, split=columns[2], daerm=metadata)
        return path


def job_for(point: Point, trial: int, collection: Collection, args: argparse.Namespace) -> Job:
    _, name, _, recipe, settings = point
    label = f"N{recipe.domains}-A{recipe.images[0]}-f{recipe.tail_fraction}-trial{trial}"
    data = collection.write(dataclasses.replace(recipe, seed=trial), args.output_dir / "data" / label)
    run = args.output_dir / label / "-".join([name, *(f"{key}={value}" for key, value in settings.items())])
    first_test = recipe.domains + recipe.held_out[0]
    return Job(
        data=str(data),
        output_dir=str(run),
        algorithm=name,
        val_envs=[*map("index:{}".format, range(recipe.domains, first_test))],
        test_envs=[*map("index:{}".format, range(first_test, first_test + recipe.held_out[1]))],
        steps=args.steps,
        checkpoint_freq=max(args.steps // 2, 1),
        seed=trial,
        trial_seed=trial,
        hparams={"eval_train_points": 16, **args.hparams, **settings},
    )


def tables(results: pd.DataFrame) -> list[Table]:
    made = []
    for experiment, own in results.groupby("experiment", sort=False):
        columns = list(dict.fromkeys(own["x"]))
        cells = {key: group.set_index("trial")["accuracy"] for key, group in own.groupby(["algorithm", "x"])}
        rows = [[name, *(score(cells[name, x]) for x in columns)] for name in dict.fromkeys(own["algorithm"])]
        if ("ERM", columns[0]) in cells:
            rows.append(["DAERM - ERM, paired", *(score(cells["DAERM", x] - cells["ERM", x]) for x in columns)])
        elif experiment == "Table 3":
            rows.append(["over none, paired", *(score(cells["DAERM", x] - cells["DAERM", "none"]) for x in columns)])
        made.append(Table(f"Test domains' top-1: {experiment}", ["", *columns], rows))
    return made


def draw(results: pd.DataFrame, job: Job, path: Path) -> None:
    figure = Figure(figsize=(13, 3.2), dpi=100, constrained_layout=True)
    *panels, chart = figure.subplots(1, 5)
    curves = results[results["experiment"] != "Table 3"].groupby("experiment", sort=False)
    for axes, (experiment, own) in zip(panels, curves):
        for name, group in own.astype({"x": float}).groupby("algorithm"):
            by_x, colour = group.groupby("x")["accuracy"], f"C{METHODS.index(name)}"
            axes.errorbar(by_x.mean().index, by_x.mean(), by_x.sem().fillna(0), marker="o", label=name, color=colour)
        axes.set(xlabel=experiment, ylabel="test top-1 (%)")
    panels[-1].legend(frameon=False)

    model, dataset = load(job.output_dir), open_dataset(job.data, Settings.read(job.hparams))
    rng, prototypes = np.random.default_rng(0), []
    for domain in dataset.domains:  # several independent prototypes of each domain, which should lie together
        for _ in range(5):
            support = domain.inputs.read(rng.choice(len(domain), min(len(domain), 200), replace=False))
            prototypes.append(model.adapt(support).prototype.mean.numpy())
    places = TSNE(perplexity=10, random_state=0).fit_transform(np.stack(prototypes))
    owner = np.arange(len(places)) // 5
    for marker, chosen in (("o", owner < model.trained.num_domains), ("x", owner >= model.trained.num_domains)):
        chart.scatter(*places[chosen].T, c=owner[chosen] % 20, cmap="tab20", vmin=0, vmax=19, s=14, marker=marker)
    chart.set(xlabel="prototypes, t-SNE; x: unseen", xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", type=lambda text: Path(text).absolute(), help="a class/image folder, or an .npz with x and y")
    add("--output_dir", type=Path, required=True)
    add("--domains", type=int, default=50, help="N")
    add("--head_classes", type=int, default=100, help="K")
    add("--images", type=int, nargs=3, default=[350, 50, 300], help="A, for training, validation and test")
    add("--tail_fraction", type=float, default=0.1, help="f")
    add("--held_out", type=int, nargs=2, default=[10, 10], help="validation and test domains")
    add("--curve_domains", type=int, nargs="*", default=[25, 100])
    add("--curve_fractions", type=float, nargs="*", default=[0.02, 0.3])
    add("--proto_domains", type=int, nargs="+", default=[3, 4, 8])
    add("--steps", type=int, default=15_001)
    add("--hparams", type=json.loads, default={"domains_per_step": 8, "table_network": False})
    add("--trials", type=int, default=3)
    args = parser.parse_args()
    os.environ["DAERM_HOME"] = str(args.output_dir / "home")
    # A run's folder is named by what varies, so the rest must not change between two calls.
    fixed = repr([args.source, args.head_classes, args.images[1:], args.held_out, args.steps, args.hparams])
    if (note := args.output_dir / "fixed.txt").exists() and note.read_text() != fixed:
        raise DaermError(f"{args.output_dir} holds runs of {note.read_text()}. Choose another --output_dir.")
    write_text(note, fixed)

    base = PaperLongTail(args.domains, args.head_classes, tuple(args.images), args.tail_fraction, tuple(args.held_out))
    collection = Collection(args.source)
    jobs = [(p, trial, job_for(p, trial, collection, args)) for trial in range(args.trials) for p in points(base, args)]
    train_missing([job for _, _, job in jobs])
    rows = [(*point[:3], trial, 100 * selected(job)["test_acc"]) for point, trial, job in jobs]
    results = pd.DataFrame(rows, columns=["experiment", "algorithm", "x", "trial", "accuracy"]).astype({"x": str})
    print(f"{hardware()}\n\n{render(tables(results), 'markdown')}")
    draw(results, jobs[SOURCES.index("prototype")][2], args.output_dir / "ablations.png")
    print(f"Saved {args.output_dir / 'ablations.png'}.")


if __name__ == "__main__":
    try:
        main()
    except DaermError as error:
        raise SystemExit(error) from None
