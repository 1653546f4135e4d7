"""Run by test_distributed.py, alone and under torchrun: several jobs for one start-up."""

import contextlib
import sys

import torch

from domainbed_daerm.method.optimisation import Stepper
from domainbed_daerm.training import loop
from domainbed_daerm.training.distributed import team_for
from domainbed_daerm.training.job import Job

data, folder, *names = sys.argv[1:]
gradients = {}
descend = Stepper.descend


def recording(self, loss, step, total, lr_name):
    descend(self, loss, step, total, lr_name)
    gradients[f"{name} {lr_name} {step}"] = torch.cat([p.grad.flatten() for p in self.parameters])


Stepper.descend = recording
# 3 domains of 5 rows, and 3 + 1 of 3 in pretraining: no share ends where a domain does.
hparams = {"mlp_width": 16, "bottleneck_dim": 16, "batch_size": 5, "proto_batch_size": 3, "proto_steps": 3}
hparams |= {"optimizer": "sgd", "lr": 0.05, "proto_lr": 0.05, "proto_points": 51}
with team_for(None) as team:
    loop.team_for = lambda _: contextlib.nullcontext(team)
    for name in names:
        algorithm, _, per_step = name.partition("-")
        settings = hparams | {"domains_per_step": int(per_step or 3)}
        loop.train(
            Job(data, f"{folder}/{name}", algorithm, test_envs=[1], steps=5, checkpoint_freq=2, hparams=settings)
        )
    torch.save(gradients, f"{folder}/gradients{team.rank}.pt")
