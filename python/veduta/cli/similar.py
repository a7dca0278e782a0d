import csv
import io
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from veduta.cli import options
from veduta.cli.console import format_count, print_status
from veduta.files.atomic import write_csv
from veduta.files.discovery import require_photos
from veduta.pipelines.outputs import validate_outputs
from veduta.runtime.errors import DataError, PhotoError
from veduta.runtime.parallel import ExecutionContext
from veduta.search.index import Match, SceneIndex
from veduta.tables.escaping import escape_text, format_path_cells

# A query photo, which is `None` for a search by text or concept, and its matches.
type SearchResult = tuple[Path | None, list[Match]]

# The minimum area fraction of a concept that filters matches and is given without one.
_DEFAULT_MIN_FRACTION = 0.05


def _parse_concepts(
    context: click.Context, option: click.Parameter, arguments: tuple[str, ...]
) -> dict[str, float | None]:
    """Parse each NAME[:SHARE]. A share is a percentage if it ends in % or exceeds 1."""
    min_fractions: dict[str, float | None] = {}
    for argument in arguments:
        if argument.strip() and ":" not in argument:
            min_fractions[argument.strip()] = None
            continue
        name, _, fraction_text = argument.strip().rpartition(":")
        try:
            fraction = float(fraction_text.removesuffix("%").replace(",", "."))
        except ValueError:
            fraction = -1
        if fraction_text.endswith("%") or fraction > 1:
            fraction /= 100
        if not name or not 0 <= fraction <= 1:
            raise click.BadParameter(f"{argument!r} is not a name and a share, such as water:40%.")
        min_fractions[name] = fraction
    return min_fractions


@click.command("similar")
@click.argument("photos", nargs=-1, type=options.PATH)
@options.exclude
@click.option(
    "--index",
    "index_path",
    required=True,
    type=options.PATH,
    metavar="INDEX",
    help="A file from 'veduta index'.",
)
@click.option(
    "-k",
    type=click.IntRange(1, 2**31 - 1),
    default=10,
    metavar="N",
    help="Matches for each query.  [default: 10]",
)
@click.option(
    "--concept", "min_fractions", multiple=True, metavar="NAME[:SHARE]", callback=_parse_concepts,
    help="Such as sky, greenery, water or building, or with a minimum share, water:40%. "
    "May be repeated.",
)  # fmt: skip
@click.option(
    "--text", metavar="WORDS", help="Search by a description, in an index with --backbone siglip."
)
@click.option(
    "--backbone", default="siglip", metavar="DIR", help="For --text: the index's weights directory."
)
@options.build_output_option(
    "OUT",
    "The CSV to write, or a page of pictures if it ends in .html.  [default: standard output]",
    required=False,
)
@options.jobs
@options.overwrite
def command(
    photos: tuple[Path, ...],
    index_path: Path,
    k: int,
    min_fractions: dict[str, float | None],
    text: str | None,
    backbone: str,
    output: Path | None,
    jobs: int | None,
    overwrite: bool,
) -> None:
    """Find the indexed photos most like each of PHOTOS, as CSV: query,rank,path,similarity.

    With --concept alone, find those with most of the concept; its share is then the similarity.
    """
    if not photos and not min_fractions and text is None:
        raise click.UsageError("Give photos to search by, --text or --concept.")
    if photos and text is not None:
        raise click.UsageError("Give photos or --text, not both.")
    query_paths = require_photos(photos) if photos else []
    if output:
        validate_outputs([output], [index_path, *query_paths], overwrite=overwrite)
    index = SceneIndex.load(index_path)
    ranks_by_area = not query_paths and text is None
    default_fraction = 0 if ranks_by_area else _DEFAULT_MIN_FRACTION
    concepts = {
        name: default_fraction if fraction is None else fraction
        for name, fraction in min_fractions.items()
    }
    results: list[SearchResult]
    if query_paths:
        outcomes = index.search_each(query_paths, k, concepts=concepts, n_jobs=jobs)
        results = _collect_readable(query_paths, outcomes)
    elif text is None:
        results = [(None, index.search(k=k, concepts=concepts))]
    else:
        results = [(None, index.search_text(text, k, concepts=concepts, backbone=backbone))]
    _warn_about_unreachable(results, index_path)
    if output and output.suffix.lower() in (".html", ".htm"):
        from veduta.report.search import write_search_report

        title = f"Most {' and '.join(concepts)}" if ranks_by_area else text or "Similar photos"
        write_search_report(output, title, results, ranks_by_area, ExecutionContext(jobs))
    else:
        _write_table(output, results, text or "")
    summary = f"Found {format_count(sum(len(matches) for _, matches in results), 'photo')}"
    if (unreadable_count := len(query_paths) - len(results)) > 0:
        summary += f"; {format_count(unreadable_count, 'query photo')} could not be read"
    print_status(f"{summary}.")


def _collect_readable(
    query_paths: list[Path], outcomes: Iterable[list[Match] | PhotoError]
) -> list[SearchResult]:
    results: list[SearchResult] = []
    for path, outcome in zip(query_paths, outcomes, strict=True):
        if isinstance(outcome, PhotoError):
            print_status(f"Warning: skipping {outcome}")
        else:
            results.append((path, outcome))
    if not results:
        raise DataError("no query photo could be read: give another")
    return results


def _warn_about_unreachable(results: list[SearchResult], index_path: Path) -> None:
    paths = {match.path for _, matches in results for match in matches if match.path}
    if missing := [path for path in paths if not path.exists()]:
        print_status(
            f"Warning: some matches are out of reach ({len(missing):,}, such as {min(missing)}): "
            f"if they were moved or deleted, run 'veduta index PHOTOS -o {index_path} --add'"
        )


def _write_table(output: Path | None, results: list[SearchResult], query_text: str) -> None:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["query", "rank", "path", "similarity"])
    base_directory = output.parent if output else None
    query_paths = [path for path, _ in results if path]
    query_cells = format_path_cells(query_paths, base_directory) or [escape_text(query_text)]
    for query_cell, (_, matches) in zip(query_cells, results, strict=True):
        paths = [match.path or Path(f"row {match.row}") for match in matches]
        path_cells = format_path_cells(paths, base_directory or Path())
        writer.writerows(
            (query_cell, rank, path_cell, f"{match.similarity:.4f}")
            for rank, (path_cell, match) in enumerate(zip(path_cells, matches, strict=True), 1)
        )
    if output:
        write_csv(output, buffer.getvalue())
    else:
        sys.stdout.buffer.write(buffer.getvalue().encode())
