"""The examples in the manual and in the released manual run as written, and links resolve."""

import inspect
import json
import re
import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import click
import pytest
import veduta
import write_api
from support.commands import run_veduta
from veduta.cli import COMMANDS, main

ROOT = Path(__file__).parents[2]
RELEASED = "tests/compatibility/released"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# Examples that need a download, a cluster, masks or the BSDS photos have their own tests.
SKIPPED_EXAMPLE = re.compile(
    r"--backbone|--text|veduta (sort|review)|from_words|--scheduler|BSDS|bsds|boundaries|plots"
)
# The pages of a group run in one directory, since the later ones use the outputs of the earlier.
PAGE_GROUPS = [
    ["sorting.md"],
    ["python.md"],
    ["contours.md"],
    ["evidence.md", "search.md"],
    ["maps.md"],
    ["trust.md", "review.md"],
]


def read_code_blocks(page, language):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def read_released_json(name):
    return json.loads((ROOT / RELEASED / name).read_text())


@pytest.fixture
def example_directory(stripes, tmp_path, monkeypatch):
    """A working directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("labelled", "held-back"):
        shutil.copytree(stripes, name)
    for name in ("survey", "photos"):
        shutil.copytree(stripes / "level", name)
    for name in ("survey/0012.jpg", "street.jpg"):
        shutil.copy(stripes / "upright" / "00.jpg", name)
    Path("names.csv").write_text("concept,name\n1,sky\n")
    Path("docs").mkdir()


def list_page_groups():
    """Return the manual's page groups, and the released ones whose examples have since changed."""

    def read_examples(pages):
        return [
            [inspect.cleandoc(block) for block in read_code_blocks(page, language)]
            for page in pages
            for language in ("sh", "python")
        ]

    groups = [["README.md"], *([f"docs/{page}" for page in group] for group in PAGE_GROUPS)]
    released = [[f"{RELEASED}/{Path(page).name.lower()}" for page in group] for group in groups]
    current_examples = list(map(read_examples, groups))
    return groups + [group for group in released if read_examples(group) not in current_examples]


@pytest.mark.parametrize("pages", list_page_groups(), ids=" ".join)
@pytest.mark.slow
def test_manual_examples_run(pages, example_directory):
    global_names = {"veduta": veduta, "photos": sorted(Path("survey").iterdir())}
    example_count = 0
    for page in pages:
        for line in "\n".join(read_code_blocks(page, "sh")).splitlines():
            if line.strip().startswith("veduta ") and not SKIPPED_EXAMPLE.search(line):
                run_veduta(*shlex.split(line, comments=True)[1:])
                example_count += 1
        for code in read_code_blocks(page, "python"):
            if not SKIPPED_EXAMPLE.search(code):
                exec(code, global_names)
                example_count += 1
    assert example_count >= 2


@pytest.mark.parametrize(("name", "released"), read_released_json("api.json").items())
def test_released_name_keeps_its_signature(name, released):
    owner_name, _, member_name = name.partition(".")
    owner = getattr(veduta, owner_name)
    if released is None:
        # An attribute of an instance is visible only in the class's docstring.
        assert not member_name or hasattr(owner, member_name) or member_name in owner.__doc__
        return
    signature = write_api.format_signature(attrgetter(name)(veduta))
    # The default executor is private, and later versions may append parameters.
    signature, released = (
        re.sub(r"map_batches=\w+", "map_batches", text) for text in (signature, released)
    )
    assert signature.startswith(released[:-1])


@pytest.mark.parametrize(("name", "released"), read_released_json("commands.json").items())
def test_released_command_keeps_its_options(name, released):
    command = main.get_command(click.Context(main), name)
    assert set(released) <= {
        flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


def test_command_table_is_complete():
    text = (ROOT / "docs/commands.md").read_text("utf-8")
    assert set(COMMANDS) <= set(re.findall(r"^\| `([a-z-]+) ", text, re.MULTILINE))


def test_python_reference_is_current_and_complete():
    assert write_api.PAGE_PATH.read_text("utf-8") == write_api.render_page(), (
        "run docs/write_api.py"
    )
    documented_names = " ".join(write_api.SECTIONS.values()).split()
    assert set(veduta.__all__) - set(documented_names) == {"PRESETS", "__version__"}


@pytest.mark.parametrize("page", ["docs/rust.md", f"{RELEASED}/rust.md"])
def test_rust_example_is_part_of_the_crate_doctest(page):
    (example,) = read_code_blocks(page, "rust")
    source = (ROOT / "rust/veduta/src/lib.rs").read_text("utf-8")
    assert [line for line in example.splitlines() if f"//! {line}".rstrip() not in source] == []


@pytest.mark.parametrize("page", ["docs/rust.md", f"{RELEASED}/rust.md"])
def test_serving_example_classifies_and_rejects_invalid_photos(
    page, example_directory, stripes_model
):
    shutil.copy(stripes_model, "scenes.veduta")
    (code,) = read_code_blocks(page, "python")
    exec(code, global_names := {"__name__": "serve"})
    client = global_names["app"].test_client()
    assert client.post("/classify", data=Path("street.jpg").read_bytes()).json["label"] == "upright"
    response = client.post("/classify", data=b"no photo")
    assert response.status_code == 400 and response.json["error"]
