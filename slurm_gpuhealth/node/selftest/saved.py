"""The file that `--save` writes, and that the tests replay.

It is a JSON object with these keys:

- `format`, `gpuhc` and `about`: FORMAT, the version that wrote it, and a contributor's own description.
- `sources`: each source's `verdict` and `seconds`.
- `expected`: the `findings`, in any order, and under `slurm` the node's state as it was parsed.
- `background`: what the readings are judged against; see `background.py`.
- `readings`: the raw answers, by source. The kernel log has records as /dev/kmsg gives them, NVML has each call with
  its answers (see `sources/nvml_recording.py`), dcgmi has each command's `args`, `code`, `out` and `err`, and Slurm has
  the lines of `scontrol show node`. The other sources have what their probe said.

`tests/unit/test_replay.py` replays every such file in `tests/fixtures/selftest/`.
"""

from __future__ import annotations

import json
import os
import pwd
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from slurm_gpuhealth import __version__
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.node.jobs import running
from slurm_gpuhealth.node.selftest import replay
from slurm_gpuhealth.node.selftest.anonymise import Anonymiser
from slurm_gpuhealth.node.selftest.run import Selftest
from slurm_gpuhealth.node.selftest.trial import Json

FORMAT = 1
# The summary is not compared, so that rewording one does not invalidate saved files.
_COMPARED = ("check", "code", "status", "gpu", "part", "remedy")
_WIDTH = 160


def _outcome(findings: Iterable[Finding], readings: Json) -> Json:
    listed = (finding.to_json() for finding in findings if finding.code != "skipped")
    brief = [{key: finding[key] for key in _COMPARED} for finding in listed]
    return {"findings": json.loads(json.dumps(brief)), "slurm": replay.slurm_node(readings)}


def _in_order(outcome: Json) -> Json:
    return {**outcome, "findings": sorted(outcome["findings"], key=lambda found: json.dumps(found, sort_keys=True))}


def replayed_and_expected(document: Json) -> tuple[Json, Json]:
    """Return the outcome of replaying the file's readings, and the outcome that the file expects."""
    if document.get("format") != FORMAT:
        raise UsageError(f"this gpuhc reads format {FORMAT} of gpuhc selftest --save, not {document.get('format')}")
    readings = document["readings"]
    replayed = _outcome(replay.findings(readings, document["background"]), readings)
    return _in_order(replayed), _in_order(document["expected"])


def replays_alike(document: Json) -> bool:
    try:
        replayed, expected = replayed_and_expected(document)
    except Exception:  # a file that crashes the replay is still worth saving
        return False
    return replayed == expected


def document(test: Selftest) -> Json:
    """Return the anonymised document to save.

    The expected outcome comes from the real readings, so a replay also shows that no alias changed a finding.
    """
    trial, config = test.trial, test.trial.config
    plain = {
        "expected": _outcome(test.findings, trial.readings),
        "background": test.background,
        "readings": trial.readings,
    }
    hosts = [config.node, os.uname().nodename.partition(".")[0]]
    users = [os.environ.get("SUDO_USER", ""), *(job.user for job in running.listed(trial.node))]
    with suppress(KeyError):
        users.append(pwd.getpwuid(os.geteuid()).pw_name)
    paths = [config.state_dir, sys.prefix, *(path for path in config.paths if path and path != "/dev/kmsg")]
    # A source's detail is left out: it is free text about this site.
    sources = [{"source": one.source, "verdict": one.result.verdict, "seconds": one.seconds} for one in test.tried]
    head = {"format": FORMAT, "gpuhc": __version__, "about": "", "sources": sources}
    return head | Anonymiser(plain, hosts, users, paths).apply(plain)


def dumps(value: Any, depth: int = 0) -> str:
    """Format JSON with a line for each call, record and finding, since a person should read it before sending it."""
    flat = json.dumps(value)
    is_numbers = isinstance(value, list) and '"' not in flat
    if len(flat) <= _WIDTH or is_numbers or not isinstance(value, dict | list):
        return flat
    if isinstance(value, dict):
        ends, items = "{}", [f"{json.dumps(key)}: {dumps(item, depth + 1)}" for key, item in value.items()]
    else:
        ends, items = "[]", [dumps(item, depth + 1) for item in value]
    margin = "\n" + " " * depth
    return f"{ends[0]}{margin} {f',{margin} '.join(items)}{margin}{ends[1]}"


def _create(path: str, text: str) -> None:
    """Write a new file. This follows no link, replaces no file, and leaves nothing behind if it fails."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            with open(fd, "w", encoding="utf-8") as file:
                file.write(text)
        except BaseException:
            os.unlink(path)
            raise
    except FileExistsError:
        raise UsageError(f"--save: {path} exists; remove it, or name another file") from None
    except OSError as error:
        raise UsageError(f"--save: cannot write {path!r}: {error.strerror}; name another file") from None


def check_path(path: str) -> None:
    """Raise UsageError unless the file can be created. A trial write also finds a full disk."""
    _create(path, "\n")
    os.unlink(path)


def write(path: str, saved: Json) -> None:
    _create(path, dumps(saved) + "\n")
