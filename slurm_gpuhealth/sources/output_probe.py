"""The child that reads the end of a job's output, as the job's user. Its argument is JSON."""

from __future__ import annotations

import glob
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress

from slurm_gpuhealth.sources.child import become, say, serve

TAIL = 256_000
SIGNS = {
    "nccl-timeout": r"Watchdog caught collective operation timeout|watchdog got stuck|NCCL (?:communicator|operation)"
    r".{0,80}timed out|ncclRemoteError|ncclTimeout\b|remote process exited or there was a network error"
    # Status 12 says that the peer never answered. NCCL has printed it as "error 12", as "status=12" and by name.
    r"|NET/IB(?:/GIN)? ?: .{0,40}Got completion .{0,200}(?:(?:with error |status=)12\b|IBV_WC_RETRY_EXC_ERR)"
    r"|NET/IB ?: \S{1,80} async fatal event: "
    r"|NET/OFI Request .{0,40}completed with error.{0,80}(?:Unresponsive receiver|Unreachable remote)",
    "cuda-hardware": r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECCUncorrectable|NvlinkUncorrectable|Contained)"
    r"|CUDA_ERROR_(?:ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|CONTAINED)|GPU is lost|GPU has fallen off the bus"
    r"|Invalid access of peer GPU memory over nvlink or a hardware error",
    "cuda-program": r"an illegal memory access was encountered|device-side assert triggered|CUDA out of memory"
    r"|CUDA error: (?:misaligned address|out of memory)|Cuda failure (?:2 )?'out of memory'",
}
_PATTERN = re.compile("%([0-9]{0,3})([%AaJjNnstuxb])")
OF_HARDWARE = frozenset(("nccl-timeout", "cuda-hardware"))


def pattern(path: str, values: Mapping[str, str]) -> str:
    """Turn a job's output path into a glob pattern.

    Slurm gives the path with its % patterns unexpanded. A pattern whose value is unknown matches anything.
    """
    if "\\" in path:  # which turns them off
        return glob.escape(path.replace("\\", ""))

    def filled(found: re.Match[str]) -> str:
        value = {"%": "%", "J": values["j"], **values}.get(found[2])
        if value is None:
            return "*"
        return glob.escape(value.zfill(min(10, int(found[1] or 0))) if value.isdecimal() else value)

    letters = {letter for _, letter in _PATTERN.findall(path)}
    if letters - {"%", *values} and letters.isdisjoint("jJ") and not {"A", "a"} <= letters & set(values):
        raise OSError(0, "its file name has no job id, so the file may be another job's")
    return _PATTERN.sub(filled, glob.escape(path))


def _tail(path: str) -> str:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG((info := os.fstat(fd)).st_mode):
            raise OSError(0, "it is not a regular file")
        return os.pread(fd, TAIL, max(0, info.st_size - TAIL)).decode(errors="replace")
    finally:
        os.close(fd)


def _files(wanted: str) -> list[str]:
    """Return the newest file that matches the pattern, if any. Of several, the job's own was written last."""
    times = {}
    for path in glob.glob(wanted):
        with suppress(OSError):
            times[path] = os.lstat(path).st_mtime
    return sorted(times, key=times.__getitem__)[-1:]


def signs(text: str) -> Iterator[tuple[str, str]]:
    """Yield each kind of SIGNS that the text shows, with the first line that shows it."""
    for kind, sign in SIGNS.items():
        if found := re.search(sign, text):
            start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 100)
            yield kind, text[start : start + 300].partition("\n")[0]


def _work(args: list[str]) -> None:
    asked = json.loads(args[0])
    become(asked["user"], asked["uid"], asked["gid"])
    for path in asked["paths"]:
        try:
            found = _files(os.path.join(glob.escape(asked["cwd"]), pattern(path, asked["values"])))
            if not found:
                raise OSError(0, "there is no such file")
            for sign in signs(_tail(found[0])):
                say(sign=sign)
        except OSError as error:
            say(problem=f"its output cannot be read: {error.strerror}")


if __name__ == "__main__":
    serve(_work)
