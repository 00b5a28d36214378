"""The limits that bound memory use, whatever the input. Past one, reading stops and the verdict is never ok."""

from slurm_gpuhealth.errors import GpuhcError

MIB = 1 << 20
MAX_LINE = 1 * MIB
MAX_REPORT = 4 * MIB  # one JSON document or table
MAX_UNFINISHED = 64 * MIB  # the reports of all hosts whose end has not come yet
MAX_HOSTS = 20_000
MAX_FINDINGS = 100_000
MAX_SPEEDS = 500_000


class Unreadable(GpuhcError):
    """Reading stops here. What was found before still counts."""


class Budget:
    """One limit that all the hosts of a file share."""

    def __init__(self, limit: int, complaint: str) -> None:
        self._left, self._complaint = limit, complaint

    def spend(self, amount: int) -> None:
        """Use up some of the limit, or give some back with a negative amount. Raises Unreadable past the limit."""
        self._left -= amount
        if self._left < 0 and amount > 0:
            raise Unreadable(self._complaint)


class Budgets:
    def __init__(self) -> None:
        self.hosts = Budget(MAX_HOSTS, f"it has more hosts than the limit of {MAX_HOSTS}")
        self.findings = Budget(MAX_FINDINGS, f"it has more findings than the limit of {MAX_FINDINGS}")
        self.speeds = Budget(MAX_SPEEDS, f"it has more speeds than the limit of {MAX_SPEEDS}")
        self.unfinished = Budget(MAX_UNFINISHED, f"unfinished reports pass the limit of {MAX_UNFINISHED // MIB} MiB")
