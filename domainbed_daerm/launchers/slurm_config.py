"""The `slurm` launcher's options: a TOML or JSON file named by DAERM_SLURM_CONFIG, then DAERM_SLURM_<OPTION>."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.readers.text import read_config
from ..settings.validation import declarations, declare, validated

_PREFIX = "DAERM_SLURM_"


@dataclass(frozen=True)
class SlurmConfig:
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
        variables = {k.removeprefix(_PREFIX).lower(): v for k, v in os.environ.items() if k.startswith(_PREFIX) and v}
        file, declared = variables.pop("config", None), declarations(cls)
        given = read_config(Path(file).expanduser()) if file else {}
        for name, text in variables.items():
            given[name] = text
            if name in declared and declared[name].kind is not str:
                with suppress(ValueError):
                    given[name] = json.loads(text.lower() if name == "wait" else text)
        return cls(**validated(given, declared, "Slurm option"))

    def parameters(self) -> dict[str, Any]:
        """For submitit's SlurmExecutor. A size of 0 leaves the choice to the cluster."""
        optional = {name: getattr(self, name) for name in ("partition", "account", "qos", "constraint")}
        optional |= {"gpus_per_node": self.gpus, "mem": self.mem_gb and f"{self.mem_gb}G"}
        cpus = self.sbatch.get("cpus-per-task") or self.sbatch.get("cpus_per_task") or self.cpus
        return {
            **{name: value for name, value in optional.items() if value},
            "job_name": "daerm",
            "time": self.time_min,
            "cpus_per_task": self.cpus,
            # Since Slurm 22.05, srun does not inherit it.
            "srun_args": [f"--cpus-per-task={cpus}"],
            "array_parallelism": self.max_running,
            "setup": self.setup,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **self.sbatch},
        }
