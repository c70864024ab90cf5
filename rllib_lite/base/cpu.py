"""Which CPU this machine has, for choosing between numerical kernels.

Timing the kernels would find the faster one more surely. But timings vary, and a run must choose
the same kernel, and so round the same way, each time it is resumed.
"""

from pathlib import Path


def is_intel() -> bool:
    """Whether the CPU is Intel's. MKL, torch's matrix library, has separate kernels for those."""
    try:
        with Path("/proc/cpuinfo").open() as cpu_info:
            return "GenuineIntel" in cpu_info.read(200)  # The vendor is in the first lines.
    except OSError:
        return False
