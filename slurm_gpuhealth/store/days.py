"""Each GPU's highest temperature and its new correctable errors, by day, for the report's trends."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Sequence

from slurm_gpuhealth.model.readings import GpuReading

KEPT = 400  # days


def note(db: sqlite3.Connection, gpus: Sequence[GpuReading]) -> None:
    """Update today's row for each GPU. Only changed rows are written, so most health checks write nothing."""
    today = int(time.time() // 86400)
    last_day = "SELECT day, temperature, corrected, counter FROM days WHERE uuid = ? ORDER BY day DESC LIMIT 1"
    for gpu in (gpu for gpu in gpus if gpu.gpu.uuid):
        last = db.execute(last_day, (gpu.gpu.uuid,)).fetchone() or (None, None, 0, None)
        hottest, corrected = last[1:3] if last[0] == today else (None, 0)
        counter = (gpu.counters or {}).get("corrected", last[3])
        if counter is not None and last[3] is not None:
            corrected += counter - last[3] if counter >= last[3] else counter  # a reset sets it to 0
        if gpu.temperature:
            hottest = max(gpu.temperature.now, hottest or 0)
        if (row := (today, hottest, corrected, counter)) != last:
            db.execute("REPLACE INTO days VALUES (?, ?, ?, ?, ?)", (today, gpu.gpu.uuid, *row[1:]))
            db.execute("DELETE FROM days WHERE day < ?", (today - KEPT,))
