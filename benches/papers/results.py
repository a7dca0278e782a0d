"""Formatting and saving the results of the papers' experiments."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benches.common.doc_tables import format_percent, write_block


@dataclass(frozen=True)
class ResultWriter:
    """Writes to `output_directory`. With `update_docs`, text also goes to docs/papers.md."""

    output_directory: Path
    update_docs: bool

    def write_text(self, block_name: str, text: str) -> None:
        print(f"{text}\n", flush=True)
        self._prepare_path(f"{block_name}.md").write_text(f"{text}\n", "utf-8")
        if self.update_docs:
            write_block("papers.md", block_name, text)

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self._prepare_path(f"{name}.png"), dpi=100)

    def _prepare_path(self, file_name: str) -> Path:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        return self.output_directory / file_name


def format_runs(fractions: Sequence[float] | np.ndarray) -> str:
    """Return the mean in percent, and the standard deviation if there are several runs."""
    deviation = f" ± {format_percent(np.std(fractions, ddof=1))}" if len(fractions) > 1 else ""
    return format_percent(fractions) + deviation
