"""The part of the probe that multiplies random matrices in each number format, so that identical GPUs can vote.

The timed products use small integers, which leave the low bits of a multiplier idle. Faulty GPUs have also been known
to pass BF16 and fail only FP32, FP64, TF32 or INT8. So this part uses fully random data, new in each run.

The products are rounded, so nobody knows the right answer. But cuBLAS gives the same bits for the same call on GPUs
with the same architecture and number of SMs. This file too imports nothing of ours, and keeps to Python 3.9.
"""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Faults depend on the data, so each format gets several sets of it.
DATA_SETS = 4
# Errors that say that the GPU or the run is in trouble, and not that the format is missing.
_TROUBLE = re.compile("uncorrectable|out of memory|ALLOC_FAILED|EXECUTION_FAILED")


class Unsupported(Exception):
    """This GPU or this PyTorch does not have the format."""


class Format(NamedTuple):
    dtype: str  # a name, since an old torch lacks some
    capability: tuple[int, int] = (0, 0)  # of the first GPUs that have it
    first_gpus: str = ""
    precision: str = "highest"  # "high" makes cuBLAS multiply FP32 as TF32


FORMATS = {
    "bf16": Format("bfloat16", (8, 0), "Ampere"),
    "fp16": Format("float16"),
    "tf32": Format("float32", (8, 0), "Ampere", "high"),
    "fp32": Format("float32"),
    "fp64": Format("float64"),
    "int8": Format("int8", (7, 5), "Turing"),
    "fp8": Format("float8_e4m3fn", (8, 9), "Ada or Hopper"),
}


class Ballot(NamedTuple):
    digest: str  # of the first product of each data set
    products: int
    changed: int  # repeats whose bits differed from the first product of the same data


def operands(dtype: torch.dtype, size: int, seed: int, place: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two matrices in which every bit of the mantissa is random."""
    seeded = torch.Generator(device=place).manual_seed(seed)
    if dtype == torch.int8:
        both = torch.randint(-128, 128, (2, size, size), generator=seeded, dtype=dtype, device=place)
    else:
        drawn = torch.float64 if dtype == torch.float64 else torch.float32
        both = torch.randn((2, size, size), generator=seeded, dtype=drawn, device=place).to(dtype)
    # For INT8 and FP8, the one layout that cuBLAS takes on every GPU is A by rows and B by columns.
    return both[0], both[1].t()


def product_bits(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the raw bits of the product. As numbers, NaN would differ from itself and -0 would equal 0."""
    if a.dtype == torch.int8:
        product = torch._int_mm(a, b)
    elif a.element_size() == 1:
        one = torch.ones((), dtype=torch.float32, device=a.device)
        product = torch._scaled_mm(a, b, scale_a=one, scale_b=one, out_dtype=torch.float32)
    else:
        product = torch.mm(a, b)
    return product.view(-1).view(torch.int32)


def checksum(bits: torch.Tensor) -> int:
    """Return a sum that changes with any one word, since each word has an odd weight of its own."""
    weights = torch.arange(1, 2 * bits.numel(), 2, dtype=torch.int64, device=bits.device).mul_(0x2545F4914F6CDD1D)
    return int(weights.mul_(bits).sum())


def _require_support(form: Format, capability: tuple[int, int], size: int, device: Any) -> None:
    if capability < form.capability:
        raise Unsupported(f"needs {form.first_gpus} or later")
    try:
        product_bits(*operands(getattr(torch, form.dtype), size, 0, device.place))
    except (AttributeError, TypeError, RuntimeError) as error:  # the calls for INT8 and FP8 are private, and change
        if _TROUBLE.search(str(error)):
            raise
        device.finish()  # after a fault of the GPU every CUDA call fails, and so does this one
        cause = str(error).strip().partition("\n")[0][:160]
        raise Unsupported(f"PyTorch {torch.__version__} cannot run it here ({cause})") from None


def ballot(name: str, device: Any, size: int, seed: int, seconds: float, beat: Callable[[], None]) -> Ballot:
    """Multiply each data set again and again, for `seconds` in all. Raises Unsupported."""
    form, sums, products, changed = FORMATS[name], [], 0, 0
    torch.set_float32_matmul_precision(form.precision)
    try:
        _require_support(form, device.capability, size, device)
        for number in range(DATA_SETS):
            a, b = operands(getattr(torch, form.dtype), size, seed + number, device.place)
            end, first, repeats = time.monotonic() + seconds / DATA_SETS, product_bits(a, b), 0
            sums.append(checksum(first))
            while not repeats or time.monotonic() < end:
                again = product_bits(a, b)
                changed += not torch.equal(again, first)
                again.zero_()  # torch reuses this memory, where the result would pass for a later one
                repeats += 1
                beat()
            products += 1 + repeats
    finally:
        torch.set_float32_matmul_precision("highest")
    return Ballot(hashlib.sha256(repr(sums).encode()).hexdigest()[:16], products, changed)
