"""Each node's last good `gpuhc bench` result, kept on the head node so that later nodes are compared with it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Collection, Mapping

from slurm_gpuhealth import files
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.load import Speeds

Book = dict[str, dict[str, Speeds]]  # by profile, and then by node


def _checked(speeds: Speeds) -> Speeds:
    return {metric: {part: float(value) for part, value in parts.items()} for metric, parts in speeds.items()}


class PeerBook:
    def __init__(self, state_dir: str, warn: Callable[[str], None]) -> None:
        self._dir, self._path, self._warn = state_dir, os.path.join(state_dir, "bench.json"), warn

    def _load(self) -> Book:
        if not os.path.exists(self._path):
            return {}
        if why := files.why_untrusted(os.stat(self._dir)):
            raise OSError(0, why)
        try:
            with open(self._path, encoding="utf-8") as file:
                profiles = json.load(file)["profiles"]
            return {key: {name: _checked(speeds) for name, speeds in nodes.items()} for key, nodes in profiles.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            aside = f"{self._path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}"
            os.rename(self._path, aside)
            self._warn(f"the file of earlier bench results is damaged, and was moved to {aside}")
            return {}

    def read(self) -> Book:
        try:
            return self._load()
        except OSError as error:
            self._warn(f"the earlier results in {self._path} are not used: {error.strerror}")
            return {}

    def add(self, results: Mapping[str, Mapping[str, Speeds]], forget: Collection[str] = ()) -> None:
        """Store the results, after dropping the earlier results of the profiles in `forget`."""
        try:
            os.makedirs(self._dir, 0o700, exist_ok=True)
            with files.Lock(f"{self._path}.lock", Deadline.after(30)):
                book = {profile: nodes for profile, nodes in self._load().items() if profile not in forget}
                for profile, nodes in results.items():
                    known = book.setdefault(profile, {})
                    known.update({name: {**known.get(name, {}), **speeds} for name, speeds in nodes.items()})
                files.replace(self._path, json.dumps({"format": 1, "profiles": book}))
        except OSError as error:
            self._warn(f"the results could not be saved in {self._path}: {error.strerror}")
