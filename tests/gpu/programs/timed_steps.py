"""Train a small model under the step timer, and time the same steps with the host's clock.

It runs in the Python that has PyTorch, where gpuhc need not be installed.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

STEPS = 20
_WIDTHS = {"cuda": 4096, "cpu": 256}  # on an H100, a product of this size takes about 3 ms
_LAYERS, _PRODUCTS_IN_A_WAIT = 3, 6


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _train(torch: Any, device: str, folder: str) -> None:
    from slurm_gpuhealth.training import StepTimer

    width, on_gpu = _WIDTHS[device], device == "cuda"
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device) for _ in range(_LAYERS)))
    batch = torch.randn(width, width, device=device)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def work() -> None:
        model.zero_grad()
        model(batch).square().mean().backward()

    def wait() -> None:
        """It stands for a collective. On a GPU it only queues work, so a timer on the host's clock would miss it."""
        for _ in range(_PRODUCTS_IN_A_WAIT):
            torch.mm(batch, batch)

    work()  # loads the kernels
    wait()
    now()
    timer = StepTimer(model, folder=folder)
    totals, works, ran_ahead, began = [], [], 0, now()
    for _ in range(STEPS):
        work()
        worked = now()
        with timer.waiting():
            wait()
        timer.step()
        ran_ahead += on_gpu and not torch.cuda.current_stream().query()
        ended = now()
        totals.append(round((ended - began) * 1e6))
        works.append(round((worked - began) * 1e6))
        began = ended
    timer.close()
    _say(device=device, torch=torch.__version__, totals=totals, works=works, ran_ahead=ran_ahead)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="for the timer's file")
    parser.add_argument("--device", choices=tuple(_WIDTHS), default="cuda")
    args = parser.parse_args()
    try:
        import torch

        if args.device == "cuda":
            torch.cuda.init()
    except (ImportError, AssertionError, RuntimeError) as error:  # a build without CUDA asserts
        _say(unavailable=str(error))
        return
    torch.set_num_threads(1)
    sys.path.insert(0, str(Path(__file__).parents[3]))
    _train(torch, args.device, args.folder)


if __name__ == "__main__":
    main()
