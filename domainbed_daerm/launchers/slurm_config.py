"""The `slurm` launcher's options: a TOML or JSON file named by DAERM_SLURM_CONFIG, then DAERM_SLURM_<OPTION>."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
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

    @property
    def cpus_per_task(self) -> int:
        """The cores of one job, whichever option gives them."""
        return int(self._own_options.get("cpus_per_task", self.cpus))

    @property
    def _own_options(self) -> dict[str, Any]:
        """`sbatch`, in submitit's spelling. In another, an option would stand in the script beside ours."""
        return {name.lstrip("-").replace("-", "_"): value for name, value in self.sbatch.items()}

    def parameters(self) -> dict[str, Any]:
        """The arguments of submitit's `SlurmExecutor.update_parameters`. What `sbatch` gives replaces ours."""
        own = self._own_options
        if "time" in own:
            raise DaermError("Give the time limit as `time_min`, and not in `sbatch`, since a task plans by it.")
        parameters = {
            "job_name": "daerm",
            "time": self.time_min,
            "cpus_per_task": self.cpus_per_task,
            "srun_args": [f"--cpus-per-task={self.cpus_per_task}"],  # since Slurm 22.05, srun does not inherit it
            "array_parallelism": self.max_running,
            "setup": self.setup,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **own},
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
        if own.keys() & {"gpus", "gpus_per_task"} or "gpu" in str(own.get("gres")):
            del optional["gpus_per_node"]
        if own.keys() & {"mem_per_cpu", "mem_per_gpu"}:
            del optional["mem"]
        return parameters | {name: value for name, value in optional.items() if value}


def _parsed(text: str, option: Setting | None) -> Any:
    """A variable's value. Text that does not parse stays text, and validation then says what was expected."""
    if option is None or option.kind is str:
        return text
    try:
        return json.loads(text.lower() if option.kind is bool else text)
    except ValueError:
        return text
