"""Write a file as root into a directory that users may be able to change."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, suppress

from slurm_gpuhealth.errors import UsageError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _replace(folder: int, name: str, data: bytes) -> None:
    mode, group = 0o600, -1
    with suppress(FileNotFoundError):
        old = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if not stat.S_ISREG(old.st_mode):
            raise OSError(0, "it is a link, or not a regular file")
        # Keep the mode and group that an administrator gave the old file. Ignore those of a user's file or hard link.
        if old.st_uid == os.geteuid() and old.st_nlink == 1:
            mode, group = old.st_mode & 0o644, old.st_gid
    temporary = f".gpuhc-{os.urandom(8).hex()}.new"
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            with suppress(PermissionError):
                os.fchown(fd, -1, group)
                os.fchmod(fd, mode)
            os.fsync(fd)
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


def write(path: str, text: str) -> None:
    """Replace the file atomically, following no symbolic link. `path` must be absolute.

    A new file has mode 0600, because a report names users, jobs and processes.
    """
    *parents, name = path.split("/")
    try:
        with ExitStack() as opened:
            folder = os.open("/", _DIRECTORY)
            opened.callback(os.close, folder)
            for parent in filter(None, parents):
                folder = os.open(parent, _DIRECTORY, dir_fd=folder)
                opened.callback(os.close, folder)
            _replace(folder, name or ".", text.encode())
    except OSError as error:
        why = "a part of its path is a link or a file" if isinstance(error, NotADirectoryError) else error.strerror
        raise UsageError(f"cannot write {path}: {why}; give --output a file by its real path") from None
