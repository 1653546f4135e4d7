"""The `slurm` launcher's options: a TOML or JSON file named by DAERM_SLURM_CONFIG, then DAERM_SLURM_<OPTION>."""

import dataclasses
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...data.text import read_config
from ...method.errors import DaermError, choices_hint

_PREFIX = "DAERM_SLURM_"


@dataclass(frozen=True)
class SlurmConfig:
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    gpus: int = 1
    cpus: int = 8
    mem_gb: int = 32
    time_min: int = 720
    max_running: int = 64
    array_size: int = 0  # 0: ask the cluster
    wait: bool = False
    setup: list[str] = field(default_factory=list)  # shell lines to run before each job
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other sbatch options

    @classmethod
    def from_environment(cls) -> "SlurmConfig":
        variables = {k.removeprefix(_PREFIX).lower(): v for k, v in os.environ.items() if k.startswith(_PREFIX) and v}
        file = variables.pop("config", None)
        kinds = {name: type(value) for name, value in dataclasses.asdict(cls()).items()}
        given = read_config(Path(file).expanduser()) if file else {}
        given |= {
            name: text if kinds.get(name) is str else _parsed(text, kinds.get(name)) for name, text in variables.items()
        }
        for name, value in given.items():
            if name not in kinds:
                raise DaermError(f"Unknown Slurm option {name!r}. {choices_hint(name, kinds)}")
            least = 0 if name in ("gpus", "mem_gb", "array_size") else 1
            if type(value) is not kinds[name] or (kinds[name] is int and value < least):
                wanted = f"an integer >= {least}" if kinds[name] is int else f"a {kinds[name].__name__}"
                raise DaermError(f"The Slurm option {name} must be {wanted}, not {value!r}.")
        return cls(**given)

    def parameters(self) -> dict[str, Any]:
        """For submitit's SlurmExecutor. A size of 0 leaves the choice to the cluster."""
        optional = {name: getattr(self, name) for name in ("partition", "account", "qos", "constraint")}
        optional |= {"gpus_per_node": self.gpus, "mem": self.mem_gb and f"{self.mem_gb}G"}
        return {
            **{name: value for name, value in optional.items() if value},
            "job_name": "daerm",
            "time": self.time_min,
            "cpus_per_task": self.cpus,
            "array_parallelism": self.max_running,
            "setup": [str(line) for line in self.setup],
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **self.sbatch},
        }


def _parsed(text: str, kind: type | None) -> Any:
    if kind is bool:
        return {"1": True, "true": True, "0": False, "false": False}.get(text.lower(), text)
    with suppress(ValueError):
        return json.loads(text)
    return text
