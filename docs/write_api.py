"""Write docs/api.md from the docstrings of the public API. A test checks that it is current."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import veduta
from numpydoc.docscrape import NumpyDocString

PAGE_PATH = Path(__file__).with_name("api.md")
SECTIONS = {
    "Classifying": "SceneClassifier load bundled learn_from_words SceneModel Prediction",
    "Explaining and evaluating": "Explanation evaluate Evaluation explanation_report "
    "evaluation_report model_report draw_figure",
    "Photos and labels": "read_labelled LabelledPhotos find_photos read_image audit Review",
    "Segmentation, concepts and search": "load_regions train_regions RegionSettings RegionModel "
    "RegionMap map_mosaic discover_concepts load_concepts ConceptModel concept_report SceneIndex",
    "Individual methods": "hog hsv_histograms FisherEncoder PatchMiner ExemplarSVM "
    "OccludedBackground ConceptTree contours score_contours SketchTokens",
    "Presets": "Preset Part Preprocessing NetworkCells",
    "Errors": "PhotoError DataError ModelFileError BackboneError",
}
# Members that only other veduta modules use, and that may change.
INTERNAL_MEMBERS = {
    "compute_grids",
    "compute_mirror_permutation",
    "decode_options",
    "encode",
    "extract_windows",
    "from_extractor_fields",
    "from_fields",
    "from_rows",
    "get_record",
    "get_state",
    "measure_area_fractions",
    "segment_photo",
    "to_fields",
}
# Classes that users obtain from a function, so their constructors are not documented.
FACTORY_BUILT_CLASSES = {"ConceptModel", "RegionModel", "SceneIndex", "SceneModel"}


def format_signature(target: object) -> str:
    """Return the parameter list of `target`, without the annotations that its docstring repeats."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(target).parameters.values()
        if parameter.name != "self"
    ]
    # The repr of a default that is a function contains its address.
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def join_lines(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())


def format_section(docstring: NumpyDocString, title: str) -> Iterator[str]:
    for item in docstring[title]:
        name, kind = (
            (item.name, item.type) if title == "Parameters" else (item.name or item.type, "")
        )
        text = ": ".join(filter(None, (kind and f"*{kind}*", join_lines(item.desc))))
        label = f"`{name}`" if title in ("Parameters", "Attributes") else f"{title} *{name}*."
        yield f"- {label} {text}".rstrip()


def list_members(owner: type) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each public method and property that veduta defines."""
    for name, member in inspect.getmembers(owner):
        function = getattr(member, "fget", getattr(member, "func", member))
        is_ours = (getattr(function, "__module__", None) or "").startswith("veduta")
        # scikit-learn generates the `set_*_request` methods.
        is_public = not (name[0] == "_" or name.endswith("_request") or name in INTERNAL_MEMBERS)
        if is_ours and is_public and inspect.isroutine(function):
            yield name, member


def format_members(owner: type) -> Iterator[str]:
    for name, member in list_members(owner):
        if text := inspect.getdoc(member):
            is_property = isinstance(member, property | cached_property)
            summary = join_lines(text.partition("\n\n")[0].splitlines())
            yield f"- `{name}{'' if is_property else format_signature(member)}` {summary}"


def format_entry(name: str) -> Iterator[str]:
    target = getattr(veduta, name)
    docstring = NumpyDocString(inspect.getdoc(target))
    yield f"### {name}"
    if name in FACTORY_BUILT_CLASSES:
        docstring["Parameters"] = []
    if docstring["Parameters"] or inspect.isfunction(target):
        yield f"`{name}{format_signature(target)}`"
    yield join_lines(docstring["Summary"] + docstring["Extended Summary"])
    titles = "Parameters", "Returns", "Raises"
    yield "\n".join(line for title in titles for line in format_section(docstring, title))
    if inspect.isclass(target):
        members = [*format_section(docstring, "Attributes"), *format_members(target)]
        yield from ["Attributes and methods:", "\n".join(members)] if members else []


def render_page() -> str:
    contents = (
        f"- **{title}:** " + ", ".join(f"[{name}](#{name.lower()})" for name in names.split())
        for title, names in SECTIONS.items()
    )
    blocks = [
        "# Python reference",
        "`python docs/write_api.py` writes this page from the docstrings. `help()` also has an "
        "example for each name, and each method's parameters. [Python](python.md) is the guide.",
        "\n".join(contents),
    ]
    for title, names in SECTIONS.items():
        blocks += [
            f"## {title}",
            *(block for name in names.split() for block in format_entry(name)),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
