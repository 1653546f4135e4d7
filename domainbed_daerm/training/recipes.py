"""The data, weights and settings of a comparison's runs: those that were made, and those that would be made now."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.identity import Identity, differ, weights_digest
from ..settings.declared import DECLARED, data_settings
from ..storage.provenance import read_provenance
from .run_folder import RunFolder, weights_in_words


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
