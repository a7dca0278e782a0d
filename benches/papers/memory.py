"""Peak memory of fitting a mixture to a million sectors. Run it in its own process, on Linux."""

from pathlib import Path

import numpy as np
from veduta import OccludedBackground

ROW_COUNT = 1_000_000
BIN_COUNT = 34
BLOCK_SIZE = 10_000


def read_status_megabytes(field_name: str) -> float:
    # `getrusage` would not do: its peak is inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field_name}:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    rng, rows = np.random.default_rng(0), np.empty((ROW_COUNT, BIN_COUNT), np.float32)
    prototypes = rng.uniform(0.2, 0.8, (6, BIN_COUNT))
    for block in np.split(rows, ROW_COUNT // BLOCK_SIZE):
        unoccluded = rng.normal(rng.choice(prototypes, BLOCK_SIZE), 0.03)
        block[:] = np.where(rng.random(block.shape) < 0.2, rng.random(block.shape), unoccluded)
    initial_megabytes = read_status_megabytes("VmRSS")
    OccludedBackground().fit(rows)
    print(
        f"Fitting {ROW_COUNT:,} rows of {BIN_COUNT} bins in float32 ({rows.nbytes / 1e6:.0f} MB) "
        f"needs at most {read_status_megabytes('VmHWM') - initial_megabytes:.0f} MB more."
    )


if __name__ == "__main__":
    main()
