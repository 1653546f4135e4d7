"""Run by test_distributed.py, alone and under torchrun: several jobs for one start-up."""

import contextlib
import sys

import torch

from domainbed_daerm.core.devices import choose_device
from domainbed_daerm.core.ranks import current_ranks, joined_ranks
from domainbed_daerm.networks.stepper import Stepper
from domainbed_daerm.settings.job import Job
from domainbed_daerm.training import runs

data, folder, *names = sys.argv[1:]
gradients = {}
descend = Stepper.descend


def recording(self, step):
    descend(self, step)
    phase = "lr" if hasattr(self.module, "classifier") else "proto_lr"
    gradients[f"{name} {phase} {step}"] = torch.cat([p.grad.flatten() for p in self.parameters]).cpu()


Stepper.descend = recording
# 3 domains of 5 rows, and 3 + 1 of 3 in pretraining: no share ends where a domain does.
hparams = {"mlp_width": 16, "bottleneck_dim": 16, "batch_size": 5, "proto_batch_size": 3, "proto_steps": 3}
hparams |= {"optimizer": "sgd", "lr": 0.05, "proto_lr": 0.05, "proto_points": 51, "mlp_dropout": 0.0}
hparams |= {"rehearsal_steps": 0}
with joined_ranks(choose_device(None)):
    runs.joined_ranks = lambda _: contextlib.nullcontext()
    for name in names:
        algorithm, _, per_step = name.partition("-")
        settings = hparams | {"domains_per_step": int(per_step or 3)}
        runs.train(
            Job(
                data=data,
                output_dir=f"{folder}/{name}",
                algorithm=algorithm,
                test_envs=[1],
                steps=5,
                checkpoint_freq=2,
                hparams=settings,
            )
        )
    torch.save(gradients, f"{folder}/gradients{current_ranks().rank}.pt")
