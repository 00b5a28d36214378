"""Find and read the files of a job's step timers."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.training import location, records
from slurm_gpuhealth.training.records import Record


def _folders(job: str, steps_dir: str) -> list[str]:
    with suppress(OSError), _as_owner_of(steps_dir), os.scandir(steps_dir) as entries:
        named = [entry for entry in entries if re.fullmatch(rf"{job}\.[0-9]+", entry.name)]
        # Anyone can make a folder with another's number in its name.
        return sorted(e.path for e in named if e.name.endswith(f".{e.stat(follow_symlinks=False).st_uid}"))
    return []


def find(job: str, configured: str | None) -> str:
    """Return the job's folder of step times: the caller's own, or else the only one with that job id."""
    places = list(dict.fromkeys(filter(None, (os.environ.get(location.VARIABLE), configured, location.FALLBACK))))
    for steps_dir in places:
        found = _folders(job, steps_dir)
        if (own := records.job_folder(steps_dir, job, os.geteuid())) in found:
            return own
        if len(found) > 1:
            raise UsageError(f"several users have step times for job {job}; give one of {', '.join(found[:5])}")
        if found:
            return found[0]
    raise UsageError(f"job {job} has no step times in {' or '.join(places)}; add a StepTimer to it, or give its folder")


def _first_owner(path: str) -> int:
    """Return the first non-root owner along the path, or 0. That user can choose where the rest of the path leads."""
    for spelling in (os.path.abspath, os.path.realpath):
        whole = Path(spelling(path))
        if uid := next(filter(None, (part.lstat().st_uid for part in (*reversed(whole.parents), whole))), 0):
            return uid
    return 0


@contextmanager
def _as_owner_of(path: str) -> Iterator[None]:
    """If run by root, take the identity of the path's owner for the block. Root must not follow a user's links."""
    if os.geteuid() != 0 or (uid := _first_owner(path)) == 0:
        yield
        return
    try:
        user = pwd.getpwuid(uid)
        theirs = os.getgrouplist(user.pw_name, gid := user.pw_gid)
    except KeyError:
        gid, theirs = 65534, []
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        os.setgroups(theirs)
        os.setegid(gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def read(folder: str) -> tuple[list[Record], dict[int, str]]:
    """Return the folder's records, and the problem with each unusable file, by rank.

    Raises UsageError if there is no record.
    """
    try:
        with _as_owner_of(folder):
            found, problems = records.read_all(folder)
    except PermissionError:
        raise UsageError(f"cannot read {folder}: permission denied; ask the job's owner to run this") from None
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}; give a job id, or a step timer's folder") from None
    if not found and problems:
        raise UsageError(
            f"cannot use {os.path.join(folder, records.file_name(min(problems)))}: {problems[min(problems)]}"
        )
    if not found:
        raise UsageError(f"{folder} has no step times; give a job id, or the folder that has {records.file_name(0)}")
    return found, problems
