"""Formatting results as Markdown, and writing them into the marked blocks of docs/."""

import argparse
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from benches import DOCS_DIRECTORY


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def format_percent(fractions: ArrayLike) -> str:
    """Format a fraction, or the mean of several fractions or booleans, with one decimal."""
    return f"{100 * np.mean(np.asarray(fractions)):.1f}"


def write_block(page_name: str, block_name: str, text: str) -> None:
    """Replace the text between `<!-- block_name -->` and `<!-- /block_name -->` in a page."""
    path = DOCS_DIRECTORY / page_name
    start, end = f"<!-- {block_name} -->", f"<!-- /{block_name} -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    page, match_count = pattern.subn(lambda _: f"{start}\n{text}\n{end}", path.read_text("utf-8"))
    if not match_count:
        raise LookupError(f"{path} has no block {start}")
    path.write_text(page, "utf-8")


def build_parser(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def run_sections(
    docstring: str | None, sections: Mapping[str, Callable[[], str]]
) -> Iterator[tuple[str, str]]:
    """Run the `sections` named on the command line, or all, and yield each name and text."""
    parser = build_parser(docstring)
    parser.add_argument("sections", nargs="*", choices=list(sections), help="default: all")
    for name in parser.parse_args().sections or sections:
        start_time = time.perf_counter()
        text = sections[name]()
        print(f"{name} ({time.perf_counter() - start_time:.0f} s)\n{text}", flush=True)
        yield name, text
