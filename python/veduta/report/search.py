"""The report of `veduta similar`."""

from collections.abc import Sequence
from pathlib import Path

from veduta.images.sources import PhotoSource
from veduta.report.rendering import StrPath, format_photo_names, write_page
from veduta.report.thumbnails import embed_thumbnails
from veduta.runtime.parallel import ExecutionContext
from veduta.search.index import Match

_THUMBNAIL_SIDE = 300
_THUMBNAIL_BUDGET = 1000


def write_search_report(
    path: StrPath,
    title: str,
    searches: Sequence[tuple[Path | None, Sequence[Match]]],
    scores_are_fractions: bool,
    context: ExecutionContext,
) -> None:
    """Write `searches`, each a query photo (or `None`) and its matches, to one HTML file.

    A match's score is shown as a percentage of its area if `scores_are_fractions`.
    """
    sections, budget = [], _THUMBNAIL_BUDGET
    omitted_count = sum(len(matches) for _, matches in searches)
    for query, matches in searches:
        if budget > 0:
            results = [
                (match.path or Path(f"row {match.row}"), match.similarity)
                for match in matches[:budget]
            ]
            sections.append((query, results))
            budget -= len(results) + 1
            omitted_count -= len(results)
    queries = [query for query, _ in sections if query]
    matched_photos = [photo for _, results in sections for photo, _ in results]
    photos = list(dict.fromkeys(queries + matched_photos))
    thumbnails = embed_thumbnails(PhotoSource([*photos]), context, _THUMBNAIL_SIDE)
    write_page(
        path,
        "search.html",
        source_photos=photos,
        title=title,
        sections=sections,
        photo_names=dict(zip(photos, format_photo_names(photos), strict=True)),
        thumbnails=dict(zip(photos, thumbnails, strict=True)),
        scores_are_fractions=scores_are_fractions,
        omitted_count=omitted_count,
    )
