"""Which CPU this is, for choosing between kernels.

Timing them would tell more surely, but a run must round alike each time it is resumed.
"""

from pathlib import Path


def is_intel() -> bool:
    """MKL, which torch multiplies with, has other kernels for Intel's CPUs than for the rest."""
    try:
        with Path("/proc/cpuinfo").open() as facts:
            return "GenuineIntel" in facts.read(200)
    except OSError:
        return False
