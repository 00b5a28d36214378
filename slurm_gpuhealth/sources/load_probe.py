"""Loads every GPU in CUDA_VISIBLE_DEVICES at once, measures its speeds, and checks all that it computes and copies.

Any interpreter with torch 2.1 runs this file by its path, so it keeps to Python 3.9, and loads nothing of ours but
`load_probe_formats.py`. It only reports. `load_probe_report.py` has the format of its lines, and says what they mean.

There is one process for each GPU, and each needs about 2 GB of host memory. All of them run each phase together. Every
product, copy and sum is checked, outside the timed span.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import importlib.util
import itertools
import json
import mmap
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

# Without -I, as `gpuhc preflight` runs it, Python has put this folder first, and torch would import our cuda.py.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
gc.disable()  # collecting would be a quarter of the time that importing takes
try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError as missing:
    if __name__ != "__main__" or missing.name != "torch":
        raise
    print(json.dumps({"event": "no_torch", "text": str(missing)}))
    sys.exit(1)
gc.freeze()
gc.enable()

if TYPE_CHECKING:
    from slurm_gpuhealth.sources import load_probe_formats as formats
else:  # by its path: with this folder in sys.path, torch would take our cuda.py for NVIDIA's package
    _spec = importlib.util.spec_from_file_location("formats", Path(__file__).with_name("load_probe_formats.py"))
    formats = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(formats)

# Seconds without progress in any process. Starting CUDA or NCCL on eight GPUs can take a minute.
PATIENCE = 120
# Seconds that the other processes get to report their errors once one has failed. The first may be only an effect.
LAST_WORDS = 2
FEWEST_ROUNDS = FEWEST_STEPS = 3
ODD = 0x9E3779B97F4A7C15  # so that multiplying by it gives every address a word of its own
EXACT = 1 << 24  # FP32 holds every integer up to this
WAITING, WORKING = 1, 2  # a process's state on the `Board`, which is 0 until the process has started

# Within a node NCCL needs no network, but would listen on one. These override the site's nccl.conf.
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
}


class Sizes(NamedTuple):
    matrix: int  # rows and columns; `operands` is exact up to 8192
    buffer: int  # bytes


SIZES = {"cuda": Sizes(8192, 256 << 20), "cpu": Sizes(128, 256 << 10)}


class Problem(Exception):
    """The probe cannot go on, for a reason that is no GPU's fault."""


def say(event: str, **fields: object) -> None:
    # One short write, so that the lines of several processes do not mix.
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


class Board:
    """Memory that the node's probe processes share. Each process writes only its own column."""

    def __init__(self, count: int) -> None:
        cells = memoryview(mmap.mmap(-1, 3 * count * 8)).cast("q")
        self.states, self.beats, self.laps = (cells[row * count : (row + 1) * count] for row in range(3))


class Team:
    """Keeps one GPU's process in step with those of the other GPUs, which in pair mode are on two nodes."""

    def __init__(self, args: argparse.Namespace, ordinal: int, board: Board, store_path: str) -> None:
        self.ordinal, self.board, self.count, self.side = ordinal, board, len(board.states), args.pair_rank
        self.size = self.count * (1 if self.side is None else 2)
        self.me = ordinal + self.count * (self.side or 0)
        self.meetings = itertools.count()
        # Longer than the parent waits, since only the parent can tell who is late.
        self.timeout = timedelta(seconds=args.wait + args.seconds + 2 * PATIENCE)
        if self.side is None:
            self.store = dist.FileStore(store_path, -1)
            self.store.set_timeout(self.timeout)
        else:
            self._find_partner(args.address, args.port)
        self.beat()

    def _find_partner(self, address: str, port: int) -> None:
        # torch's own attempts to connect come ever more rarely.
        while self.me and not _listens(address, port):
            time.sleep(0.2)
        self.store = dist.TCPStore(address, port, is_master=not self.me, timeout=self.timeout, wait_for_workers=False)
        self.store.set(f"gpus/{self.side}", str(self.count))
        theirs = int(self.store.get(f"gpus/{1 - self.side}"))
        if theirs != self.count:
            raise Problem(f"this node has {self.count} GPUs and the other node has {theirs}")

    def beat(self, state: int = WORKING) -> None:
        self.board.states[self.ordinal] = state
        self.board.beats[self.ordinal] += 1

    def meet(self, offer: int = 0) -> int:
        """Wait for all processes, and return the lowest `offer` among them."""
        self.beat(WAITING)
        meeting = next(self.meetings)
        self.store.set(f"meet/{meeting}/{self.me}", str(offer))
        least = min(int(self.store.get(f"meet/{meeting}/{other}")) for other in range(self.size))
        self.beat()
        return least

    def line_up(self) -> None:
        """Wait for the node's other processes. The store is too slow to start a transfer of milliseconds together."""
        self.beat(WAITING)
        self.board.laps[self.ordinal] += 1
        while min(self.board.laps) < self.board.laps[self.ordinal]:
            time.sleep(0.00005)
        self.beat()

    def start_collectives(self, backend: str) -> tuple[int, int]:
        """Return our rank, and the number of ranks.

        In pair mode each GPU is grouped only with the GPU of the same number on the other node. One group of all the
        GPUs would let NCCL go round a bad NIC over NVLink, and could not tell which NIC it was.
        """
        name, rank, ranks = ("node", self.me, self.size) if self.side is None else (self.ordinal, self.side, 2)
        store = dist.PrefixStore(f"group/{name}", self.store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=self.timeout)
        return rank, ranks

    def leave(self) -> None:
        self.meet()
        self.beat(WAITING)
        if self.me:
            self.store.set(f"left/{self.me}", "1")
        else:  # the store of a pair ends with this process
            for other in range(1, self.size):
                self.store.get(f"left/{other}")


def _listens(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


class Cpu:
    """Stands in for a GPU, so that everything but `Cuda` runs on any machine."""

    backend, can_pin = "gloo", False

    def __init__(self, ordinal: int) -> None:
        self.place = torch.device("cpu")
        self.name = self.kind = "CPU"
        self.capability = (9, 0)  # torch has every format on the CPU
        self.uuid: str | None = None

    def mark(self) -> Any:
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def finish(self) -> None:
        """Wait for the work that is queued."""

    def release(self) -> None:
        """Give back the memory that torch keeps for reuse."""

    def free_bytes(self) -> int:
        return 10 * SIZES["cpu"].buffer


class Cuda(Cpu):
    backend, can_pin = "nccl", True

    def __init__(self, ordinal: int) -> None:
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:  # a build without CUDA asserts
            raise Problem(f"torch cannot use CUDA: {error}") from None
        bind_near(ordinal)
        torch.cuda.set_device(ordinal)
        found = torch.cuda.get_device_properties(ordinal)
        self.place = torch.device("cuda", ordinal)
        self.name, self.capability = found.name, (found.major, found.minor)
        self.kind = f"{found.name}, sm_{found.major}{found.minor}, {found.multi_processor_count} SMs"
        self.uuid = f"GPU-{found.uuid}" if hasattr(found, "uuid") else None

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def finish(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:
            raise Problem("another process holds most of a GPU's memory")
        return int(free)


def bind_near(ordinal: int) -> None:
    """Run on the GPU's NUMA node, where Linux then also puts the host buffers."""
    with suppress(OSError, ValueError):
        # Only late releases of torch give the PCI address.
        driver, device, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetPCIBusId(address, 32, device):
            return
        listed = Path("/sys/bus/pci/devices", address.value.decode().lower(), "local_cpulist").read_text()
        spans = [span.split("-") for span in listed.split(",")]
        os.sched_setaffinity(0, {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)})


def signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def words(count: int, place: Any = "cpu") -> torch.Tensor:
    """Return distinct, random-looking 64-bit words, which the host and a GPU can each compute independently."""
    return torch.arange(1, count + 1, dtype=torch.int64, device=place).mul_(signed(ODD))


@cache  # it takes seconds, in which the GPU would cool
def operands(size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return dense matrices A and B of integers that BF16 holds, and their product, all made on the host.

    Along the summed dimension they come in blocks of eight:

        A:   p     q    p+q  p-q   u  v   -u'  -v'
        B:  -r-s   s-r   r    s    x  y    x'   y'

    The first four terms are large, which keeps the multipliers busy, and add up to 0. No two mirror each other, so
    a multiplier's mistakes do not cancel. The next two leave a carry of at most 128, and the last two take back
    that of the block before, so a block that is lost shows. The product is the last carry. Any run of whole blocks
    adds up to at most 256, which BF16 holds, so split-K is exact even with partial sums in BF16. The terms of one
    sign add up to at most (2 * 89**2 + 256) * size / 8, below 2**24, so FP32 is exact in any order.
    """
    seeded = torch.Generator().manual_seed(0)

    def draw(top: int) -> Any:
        return torch.randint(-top, top + 1, (4, size, size // 8), generator=seeded, dtype=torch.int16)

    def before(carry: torch.Tensor) -> torch.Tensor:
        return torch.cat((torch.zeros_like(carry[:, :1]), carry[:, :-1]), dim=1)

    (p, q, r, s), (u, v, x, y) = draw(89), draw(8)
    a = torch.stack((p, q, p + q, p - q, u, v, -before(u), -before(v)), dim=2).view(size, size)
    b = torch.stack((-r - s, s - r, r, s, x, y, before(x), before(y)), dim=2).view(size, size)
    return a, b.t(), torch.outer(u[:, -1], x[:, -1]) + torch.outer(v[:, -1], y[:, -1])


def differs(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Return whether the tensors differ. The result stays on the device, so that its queue does not run dry."""
    return torch.ne(got, wanted).any()


class Load(NamedTuple):
    """One step of a phase. Only `run` is timed."""

    amount: float  # what a step does, in the unit of the speed times seconds
    prepare: Callable[[], object]  # spoils the last result, which would otherwise pass for this one
    run: Callable[[], object]
    is_wrong: Callable[[], Any]
    in_step: bool = False  # all processes must take the same number of steps


class Probe:
    """Runs the phases of the load test on one GPU."""

    def __init__(self, team: Team, device: Cpu, sizes: Sizes, seed: int) -> None:
        self.team, self.device, self.sizes, self.seed = team, device, sizes, seed
        self.phase, self.seconds, self.complaints = "", 0.0, 0

    def run(self, seconds: float) -> None:
        about = {"uuid": self.device.uuid, "name": self.device.name, "kind": self.device.kind}
        say("gpu", ordinal=self.team.ordinal, **about, torch=torch.__version__, cuda=torch.version.cuda)
        # Each with its share of the time. The memory pattern comes before NCCL takes its buffers.
        phases: tuple[tuple[str, float, Callable[[], None]], ...] = (
            ("pattern", 0.10, self.pattern),
            ("memory", 0.05, self.memory),
            ("h2d_pinned", 0.04, partial(self.transfer, to_device=True, pinned=True)),
            ("d2h_pinned", 0.04, partial(self.transfer, to_device=False, pinned=True)),
            ("h2d_pageable", 0.04, partial(self.transfer, to_device=True, pinned=False)),
            ("d2h_pageable", 0.04, partial(self.transfer, to_device=False, pinned=False)),
            ("fp32", 0.19, partial(self.product, torch.float32)),
            ("bf16", 0.40, partial(self.product, torch.bfloat16)),
            # On a hot GPU. Their time comes on top, since a shorter phase above would not match the stored speeds.
            *((f"vote_{name}", 0.03, partial(self.vote, name)) for name in formats.FORMATS),
            ("all_reduce", 0.10, self.all_reduce),
        )
        for name, share, phase in phases if self.team.side is None else (("pair", 1.0, self.all_reduce),):
            self.phase, self.seconds, self.complaints = name, share * seconds, 0
            phase()
            self.device.release()
        self.team.leave()

    def tell(self, event: str, **fields: object) -> None:
        say(event, ordinal=self.team.ordinal, phase=self.phase, **fields)

    def judge(self, checks: list[Any], number: int) -> None:
        failed = sum(map(bool, checks))
        if failed and self.complaints < 5:
            self.complaints += 1
            self.tell("wrong", detail=f"{failed} of {len(checks)} checks failed in round {number}")

    def take_round(self, load: Load, steps: int, number: int) -> float:
        spans, checks = [], []
        for _ in range(steps):
            load.prepare()
            start = self.device.mark()
            load.run()
            spans.append((start, self.device.mark()))
            checks.append(load.is_wrong())
        self.device.finish()
        self.judge(checks, number)
        self.team.beat()
        # The first step starts on an idle GPU, and in a collective it waits for the others.
        return load.amount * (steps - 1) / sum(self.device.between(*span) for span in spans[1:])

    def sustain(self, load: Load) -> None:
        self.take_round(load, FEWEST_STEPS, 0)  # loads the kernels, and connects NCCL
        self.team.meet()
        end, steps, speeds = time.monotonic() + self.seconds, FEWEST_STEPS, list[float]()
        while steps:
            began = time.monotonic()
            speeds.append(self.take_round(load, steps, len(speeds) + 1))
            now = time.monotonic()
            fitting = int(steps * min(0.5, self.seconds / 8) / (now - began))
            steps = 0 if now >= end and len(speeds) >= FEWEST_ROUNDS else max(FEWEST_STEPS, min(fitting, 1000))
            if load.in_step:
                steps = self.team.meet(steps)
        # The first third runs on boost clocks that a warm GPU does not keep.
        self.tell("done", speed=float(f"{statistics.median(speeds[len(speeds) // 3 :]):.5g}"), rounds=len(speeds))

    def pattern(self) -> None:
        length = self.sizes.buffer // 8
        first = words(length, self.device.place)
        scratch = torch.empty_like(first)
        chunks = [torch.empty_like(first) for _ in range(int(0.9 * self.device.free_bytes()) // self.sizes.buffer)]
        if not chunks:
            raise Problem("a GPU has too little free memory")

        def wanted(index: int, number: int) -> torch.Tensor:
            # The sequence runs on through all chunks. Each odd round inverts the one before.
            torch.add(first, signed((number // 2 * len(chunks) + index) * length * ODD), out=scratch)
            return scratch.bitwise_not_() if number % 2 else scratch

        self.team.meet()
        end, number = time.monotonic() + self.seconds, 0
        while number < 2 or number % 2 or time.monotonic() < end:
            # All is written before any is read, so that two addresses that reach one cell show, and no cache helps.
            for index, chunk in enumerate(chunks):
                chunk.copy_(wanted(index, number))
            self.judge([differs(chunk, wanted(index, number)) for index, chunk in enumerate(chunks)], number)
            self.team.beat()
            number += 1
        self.tell("done", bytes=len(chunks) * self.sizes.buffer, rounds=number)

    def memory(self) -> None:
        size = 4 * self.sizes.buffer  # far beyond the L2 cache
        source = words(size // 8, self.device.place)
        target = torch.empty_like(source)
        # Each byte is both read and written.
        self.sustain(Load(2 * size / 1e9, target.zero_, lambda: target.copy_(source), lambda: differs(target, source)))

    def transfer(self, to_device: bool, pinned: bool) -> None:
        length = self.sizes.buffer // 8
        host = torch.empty(length, dtype=torch.int64, pin_memory=pinned and self.device.can_pin)
        device = torch.empty(length, dtype=torch.int64, device=self.device.place)
        source, target = (host, device) if to_device else (device, host)
        source.copy_(words(length, source.device))
        wanted = words(length, target.device)

        def prepare() -> None:
            target.zero_()
            self.device.finish()
            # GPUs share PCIe switches and host memory. Overlapping only by chance, they would differ by chance.
            self.team.line_up()

        def is_wrong() -> bool:
            self.device.finish()
            return not torch.equal(target, wanted)

        copy = partial(target.copy_, source, non_blocking=pinned)
        self.sustain(Load(self.sizes.buffer / 1e9, prepare, copy, is_wrong, in_step=True))

    def product(self, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and self.device.capability < (8, 0):
            self.tell("skipped", why="needs Ampere or later")
            self.team.meet()  # a newer GPU beside this one waits for it in `sustain`
            return
        a, b, wanted = (matrix.to(dtype).to(self.device.place) for matrix in operands(self.sizes.matrix))
        got = torch.empty_like(wanted)
        spoil, multiply = partial(got.fill_, float("nan")), partial(torch.mm, a, b, out=got)
        self.sustain(Load(2 * self.sizes.matrix**3 / 1e12, spoil, multiply, lambda: differs(got, wanted)))

    def vote(self, name: str) -> None:
        try:
            ballot = formats.ballot(name, self.device, self.sizes.matrix // 2, self.seed, self.seconds, self.team.beat)
        except formats.Unsupported as why:
            self.tell("skipped", why=str(why))
        else:
            self.tell("done", **ballot._asdict(), seed=self.seed)

    def all_reduce(self) -> None:
        if self.team.size == 1:
            self.tell("skipped", why="needs two GPUs")
            return
        rank, ranks = self.team.start_collectives(self.device.backend)
        # Rank r gives r + 1 times the same integers, small enough for the sum to be exact in any order.
        weight = ranks * (ranks + 1) // 2
        base = words(self.sizes.buffer // 4).div_(1 << 32, rounding_mode="floor").remainder_(EXACT // weight).float()
        mine, wanted = (base * (rank + 1)).to(self.device.place), (base * weight).to(self.device.place)
        got = torch.empty_like(mine)

        def prepare() -> None:
            # The sign changes at each step, so that what the last one left in NCCL's buffers is wrong for this one.
            wanted.neg_()
            got.copy_(mine.neg_())

        on_bus = self.sizes.buffer / 1e9 * 2 * (ranks - 1) / ranks
        self.sustain(Load(on_bus, prepare, lambda: dist.all_reduce(got), lambda: differs(got, wanted), in_step=True))


def work(args: argparse.Namespace, ordinal: int, board: Board, store_path: str, parent: int) -> NoReturn:
    """Run the probe on one GPU, and exit. This skips Python's clean-up, in which NCCL can hang."""
    code = 1
    try:
        if ctypes.CDLL(None).prctl(1, int(signal.SIGKILL), 0, 0, 0) or os.getppid() != parent:  # PR_SET_PDEATHSIG
            raise Problem("cannot tie a process to its parent")
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        team = Team(args, ordinal, board, store_path)
        Probe(team, (Cuda if args.device == "cuda" else Cpu)(ordinal), SIZES[args.device], args.seed).run(args.seconds)
        code = 0
    except Problem as problem:
        say("error", ordinal=None, text=str(problem)[:600])
    except Exception as error:
        say("error", ordinal=ordinal, text=(str(error) or type(error).__name__)[:600])
        traceback.print_exc()
    finally:
        os._exit(code)


def reap(running: dict[int, int]) -> dict[int, int]:
    """Take the processes that have ended out of `running`, and return their exit codes by ordinal."""
    codes = {}
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            codes[running.pop(pid)] = os.waitstatus_to_exitcode(status)
    return codes


def outwait(running: dict[int, int], seconds: float) -> None:
    end = time.monotonic() + seconds
    while running and time.monotonic() < end:
        time.sleep(0.02)
        reap(running)


def supervise(running: dict[int, int], board: Board, args: argparse.Namespace) -> bool:
    """Wait for the processes, and return whether all succeeded. Return early if one fails or none makes progress."""
    beats, since = 0, time.monotonic()
    while running:
        time.sleep(0.05)
        if failed := {ordinal: code for ordinal, code in reap(running).items() if code}:
            for ordinal, code in failed.items():
                how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
                say("error", ordinal=ordinal, text=f"its process {how}", code=code)
            # What the others say of a peer that was killed from outside is no evidence.
            outwait(running, 0 if {-signal.SIGKILL, -signal.SIGTERM} & set(failed.values()) else LAST_WORDS)
            return False
        if sum(board.beats) != beats:
            beats, since = sum(board.beats), time.monotonic()
        alone = args.pair_rank is not None and not beats
        if time.monotonic() - since > (args.wait if alone else PATIENCE):
            stuck = [str(ordinal) for ordinal in running.values() if board.states[ordinal] != WAITING]
            who = f"device {', '.join(stuck)}" if stuck else "the other node"
            silence = f"{who} made no progress for {PATIENCE} s"
            say(
                "error",
                ordinal=None,
                text=f"the other node did not connect within {args.wait:g} s" if alone else silence,
            )
            return False
    return True


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="time under load; the vote comes on top")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(4), "big"), help="of the vote's data")
    parser.add_argument("--device", choices=tuple(SIZES), default="cuda", help="cpu tries the probe without a GPU")
    parser.add_argument("--pair-rank", type=int, choices=(0, 1), help="run only an all-reduce with another node")
    parser.add_argument("--address", help="the node whose pair rank is 0")
    parser.add_argument("--port", type=int, help="where that node listens")
    parser.add_argument("--wait", type=float, default=PATIENCE, help="seconds to wait for the other node to come")
    args = parser.parse_args()
    if len({args.pair_rank is None, args.address is None, args.port is None}) > 1:
        parser.error("--pair-rank, --address and --port go together")
    if not (0 <= args.seconds < 1e6 and 0 <= args.wait < 1e6):
        parser.error("--seconds and --wait take from 0 to 999999 seconds")
    if args.port is not None and not 0 < args.port < 1 << 16:
        parser.error("--port takes from 1 to 65535")
    return args


def main() -> int:
    args = arguments()
    # Asking CUDA here would make it unusable after the fork.
    count = len([entry for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.strip()])
    if not count:
        say("error", ordinal=None, text="CUDA_VISIBLE_DEVICES names no GPU")
        return 1
    # The first two would overrule each phase's choice between FP32 and TF32.
    for name in ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NCCL_COMM_ID"):
        os.environ.pop(name, None)
    # RAS listens on a fixed port. NVLink between nodes would carry a pair's traffic past the NICs.
    os.environ.update(NCCL_RAS_ENABLE="0", NCCL_MNNVL_ENABLE="0")
    if args.pair_rank is None:
        os.environ.update(LOOPBACK_ONLY)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, there would be no exit codes
    board, parent, running = Board(count), os.getpid(), {}
    with tempfile.TemporaryFile() as store:  # it has no name, so not even SIGKILL leaves it behind
        try:
            for ordinal in range(count):
                running[os.fork() or work(args, ordinal, board, f"/proc/self/fd/{store.fileno()}", parent)] = ordinal
            return 0 if supervise(running, board, args) else 1
        finally:
            for pid in running:
                os.kill(pid, signal.SIGKILL)
            outwait(running, 10)  # the next test wants the GPUs, but a process stuck in the driver does not die


if __name__ == "__main__":
    sys.exit(main())
