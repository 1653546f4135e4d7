"""The `slurm` launcher's options: a TOML or JSON file named by DAERM_SLURM_CONFIG, then DAERM_SLURM_<OPTION>."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.readers.text import read_config
from ..settings.validation import Setting, declarations, declare, validated

_PREFIX = "DAERM_SLURM_"


@dataclass(frozen=True)
class SlurmConfig:
    """What each job asks of the cluster, and how the jobs are queued. docs/sweeps.md lists the options."""

    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    gpus: int = declare(1, ge=0)
    cpus: int = declare(8, ge=1)
    mem_gb: int = declare(32, ge=0)
    time_min: int = declare(720, ge=1)
    max_running: int = declare(64, ge=1)
    array_size: int = declare(0, ge=0)  # 0: ask the cluster
    max_queued: int = declare(0, ge=0)  # 0: ask the cluster
    wait: bool = False
    setup: list[str] = field(default_factory=list)  # shell lines to run before each job
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other sbatch options

    @classmethod
    def from_environment(cls) -> "SlurmConfig":
        """The file's options, with those of the environment variables on top."""
        variables = {}
        for variable, text in os.environ.items():
            if variable.startswith(_PREFIX) and text:
                variables[variable.removeprefix(_PREFIX).lower()] = text
        file = variables.pop("config", None)
        options = read_config(Path(file).expanduser()) if file else {}
        declared = declarations(cls)
        for name, text in variables.items():
            options[name] = _parsed(text, declared.get(name))
        return cls(**validated(options, declared, "Slurm option"))

    def parameters(self) -> dict[str, Any]:
        """The arguments of submitit's `SlurmExecutor.update_parameters`."""
        cpus = self.sbatch.get("cpus-per-task") or self.sbatch.get("cpus_per_task") or self.cpus
        parameters = {
            "job_name": "daerm",
            "time": self.time_min,
            "cpus_per_task": self.cpus,
            "srun_args": [f"--cpus-per-task={cpus}"],  # since Slurm 22.05, srun does not inherit it
            "array_parallelism": self.max_running,
            "setup": self.setup,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **self.sbatch},
        }
        # An empty name, or a size of 0, leaves the choice to the cluster.
        optional = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "gpus_per_node": self.gpus,
            "mem": f"{self.mem_gb}G" if self.mem_gb else None,
        }
        return parameters | {name: value for name, value in optional.items() if value}


def _parsed(text: str, option: Setting | None) -> Any:
    """A variable's value. Text that does not parse stays text, and validation then says what was expected."""
    if option is None or option.kind is str:
        return text
    try:
        return json.loads(text.lower() if option.kind is bool else text)
    except ValueError:
        return text
