"""The reports in Chromium, opened as local files. Class, concept and file names contain markup."""

import shutil

import pytest
import veduta
from veduta.data.concept_names import read_concept_names

MARKUP = "<img src=x onerror=alert(1)>"
QUOTED_MARKUP = "\"'></template></script><img src=y onerror=alert(2)>"
PAGE_NAMES = ("explanation", "evaluation", "model", "concepts", "notebook")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page_directory(stripes, tmp_path_factory):
    directory, dataset = tmp_path_factory.mktemp("pages"), veduta.read_labelled(stripes)
    renames = {"level": MARKUP, "slanted": QUOTED_MARKUP}
    labels = [renames.get(label, label) for label in dataset.labels]
    paths = [shutil.copy(dataset.paths[0], directory / f"{MARKUP}.jpg"), *dataset.paths[1:]]
    model = veduta.SceneClassifier().fit(paths, labels).model_
    (broken_path := directory / f"broken {MARKUP}.jpg").write_bytes(b"")
    explained_paths = [paths[0], paths[20], broken_path]
    with pytest.warns(UserWarning, match="skipping|training photos"):
        veduta.explanation_report(
            model, explained_paths, directory / "explanation.html", training_photos=stripes
        )
    evaluation = veduta.evaluate(model, [*paths, broken_path], ["upright", *labels[1:], "upright"])
    veduta.evaluation_report(evaluation, directory / "evaluation.html")
    veduta.model_report(model, directory / "model.html", training_photos=stripes)
    concept_names = {1: MARKUP, 2: QUOTED_MARKUP, 3: QUOTED_MARKUP}
    concepts = veduta.discover_concepts(paths).named(concept_names)
    veduta.concept_report(concepts, [*paths[::6], broken_path], directory / "concepts.html")
    notebook_html = model.explain(paths[0])._repr_html_()
    (directory / "notebook.html").write_text(f'<meta charset="utf-8">{notebook_html}', "utf-8")
    return directory


@pytest.fixture
def open_page(browser, page_directory):
    """Opens a page. The test fails on any console message, error, alert or further request."""
    page, errors, request_urls = browser.new_page(), [], []
    for event in ("console", "pageerror"):
        page.on(event, errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request_urls.append(request.url))

    def open_page(name, width=1200):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto((page_directory / f"{name}.html").as_uri())
        return page

    yield open_page
    assert errors == []
    assert request_urls == [page.url]
    page.close()


@pytest.mark.parametrize("width", [1200, 360])
@pytest.mark.parametrize("name", PAGE_NAMES)
def test_page_loads_images_fits_viewport_and_escapes_names(name, width, open_page, page_directory):
    frame = open_page(name, width).frames[-1]
    assert MARKUP in frame.inner_text("main")
    assert frame.locator("[onerror]").count() == 0
    assert frame.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page_directory.parent.name not in frame.content()


def test_notebook_iframe_resizes_to_its_content(open_page):
    open_page("notebook").frames[-1].wait_for_function(
        "() => document.documentElement.scrollHeight <= innerHeight"
    )


def test_patch_highlights_its_box_on_hover_and_focus(open_page):
    page = open_page("explanation")
    assert f"{MARKUP}.jpg" in page.inner_text("#p1-evidence")
    visible_boxes = page.locator(".evidence-map .box:visible")
    patches = page.locator("#p1-evidence .patch")
    assert visible_boxes.count() == 0
    patches.nth(1).hover()
    assert visible_boxes.all_inner_texts() == ["2"]
    page.mouse.move(0, 0)
    assert visible_boxes.count() == 0
    patches.first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert visible_boxes.all_inner_texts() == ["3"]

    box = visible_boxes.bounding_box()
    photo = page.locator(".evidence-map .layers").first.bounding_box()
    bounds = [box["x"] - photo["x"], box["y"] - photo["y"], box["width"], box["height"]]
    view_box = patches.nth(2).locator(".best-match").get_attribute("viewBox").split()
    expected = pytest.approx([*map(float, view_box)], abs=0.01)
    assert [length / photo["width"] for length in bounds] == expected


def test_matrix_cell_opens_its_photos_by_mouse_and_keyboard(open_page):
    page = open_page("evaluation")
    dialog, incorrect_cell = page.locator("dialog"), page.locator(".matrix button.incorrect")
    incorrect_cell.click()
    assert f"upright taken for {MARKUP}: 1 photo" in dialog.inner_text()
    assert f"{MARKUP}.jpg" in dialog.inner_text()
    dialog.get_by_role("button", name="Close").click()
    assert dialog.is_hidden()
    incorrect_cell.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert "upright recognised" in dialog.inner_text()
    assert dialog.locator("img").count() == 12
    page.keyboard.press("Escape")
    assert dialog.is_hidden()


def test_region_list_item_highlights_its_region_on_focus(open_page):
    page = open_page("concepts")
    button, region = page.locator(".region-list button").first, page.locator(".region.highlighted")
    button.focus()
    assert region.get_attribute("data-key") == button.get_attribute("data-key")


def test_downloaded_concept_names_round_trip(open_page, tmp_path):
    page = open_page("concepts")
    page.get_by_label("Name of concept 3", exact=True).fill('=prés, "salés"')
    with page.expect_download() as download:
        page.get_by_role("button", name="Save names.csv").press("Enter")
    download.value.save_as(tmp_path / "names.csv")
    expected = {1: MARKUP, 2: QUOTED_MARKUP, 3: '=prés, "salés"'}
    assert read_concept_names(tmp_path / "names.csv") == expected
