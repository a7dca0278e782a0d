"""The page of `veduta review`, in Chromium and through plain requests on loopback."""

import http.client
import json
import shutil
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import veduta
from support.commands import VEDUTA_COMMAND

MARKUP = "<img src=x onerror=alert(1)>"
TIMEOUT_MS = 90_000

pytestmark = pytest.mark.slow


@pytest.fixture
def server(stripes, tmp_path):
    """The command's `url` and `process`. Each photo's name starts with its class."""
    (tmp_path / "photos").mkdir()
    for path in stripes.glob("*/*.jpg"):
        shutil.copy(path, tmp_path / "photos" / f"{path.parent.name} {MARKUP}{path.name}")
    command = [*VEDUTA_COMMAND, "review", "photos", "--labels", "labels.csv", "--no-browser"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        yield SimpleNamespace(url=process.stderr.readline().split()[-1], process=process)
        process.kill()


@pytest.fixture
def page(browser, server):
    """The loaded page. A script error, an alert or an external request fails the test."""
    page, errors = browser.new_page(), []

    def handle_dialog(dialog):
        return dialog.accept() if dialog.type == "confirm" else errors.append(dialog)

    def handle_request(request):
        if not request.url.startswith((server.url, "data:")):
            errors.append(request)

    page.on("pageerror", errors.append)
    page.on("dialog", handle_dialog)
    page.on("request", handle_request)
    page.goto(server.url)
    page.wait_for_selector(".tile:focus", timeout=TIMEOUT_MS)
    yield page
    page.close()
    assert not errors


def wait_for_label_count(page, count):
    page.wait_for_selector(f"#progress:has-text('{count} of 36')")


def test_keyboard_labels_undoes_and_finishes(page, tmp_path):
    from playwright.sync_api import expect

    class_names, tile_count = [], page.locator("#grid .tile").count()
    for label_count in range(1, 19):
        class_name = page.locator(".tile:focus").get_attribute("title").split()[0]
        if class_name in class_names:
            page.keyboard.press(str(class_names.index(class_name) + 1))
        else:
            class_names.append(class_name)
            page.keyboard.press("n")
            page.wait_for_selector("#prompt-input:focus")
            page.keyboard.type(f"{class_name} {MARKUP}\n")
        wait_for_label_count(page, label_count)
        expect(page.locator("#grid .tile")).to_have_count(tile_count - label_count)
        if len(class_names) == 3:
            break
        for _ in range(2):
            page.keyboard.press("ArrowDown")
    page.keyboard.press("r")
    section = page.locator("#grid section:has-text('Guessed')").first
    section.wait_for()
    section_size = section.locator(".tile").count()
    section.locator(".tile").first.focus()
    for key, expected_count in ("Enter", label_count + section_size), ("z", label_count):
        page.keyboard.press(key)
        wait_for_label_count(page, expected_count)
    page.keyboard.press("f")
    page.wait_for_selector("#finish-dialog[open]")
    for key in "ArrowDown", "Tab", "Enter":
        page.keyboard.press(key)
    page.wait_for_selector("#message:has-text('labels-sorted')", timeout=TIMEOUT_MS)
    assert len(list((tmp_path / "labels-sorted").rglob("*.jpg"))) == 36
    expected_classes = {f"{name} {MARKUP}" for name in class_names}
    assert set(veduta.load(tmp_path / "labels.veduta").classes) == expected_classes


def test_mouse_labels_and_ignored_box_survive_a_kill(page, server, tmp_path):
    for class_count, class_name in enumerate(("level", "upright"), 1):
        for checkbox in page.locator(f".tile[title^={class_name}] .checkbox").all()[:3]:
            checkbox.click()
        page.get_by_role("button", name="Other…").click()
        page.fill("#prompt-input", class_name)
        page.get_by_role("button", name="Save").click()
        wait_for_label_count(page, 3 * class_count)
    page.reload()
    page.locator("section:has-text('Guessed') .tile[title^=level]").first.click()
    page.frame_locator("#evidence").locator(".examples").first.wait_for(timeout=TIMEOUT_MS)
    assert set(page.locator("#influential-photos .badge").all_inner_texts()) == {"level"}
    frame = page.locator("#image-frame").bounding_box()
    page.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] * 0.75)
    page.mouse.down()
    page.mouse.move(frame["x"] + frame["width"] + 9, frame["y"] + frame["height"] + 9)
    with page.expect_response("**/ignore"):
        page.mouse.up()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    server.process.kill()
    server.process.wait()
    reopened = veduta.Review(tmp_path / "photos", tmp_path / "labels.csv", wait=False)
    assert len(reopened.labels()) == 6
    assert reopened.ignored[0] == pytest.approx((0.5, 0.75, 1, 1), abs=0.01)


def test_server_rejects_unauthorised_and_malformed_requests(server, tmp_path):
    address = urlsplit(server.url)
    same_origin, body = {"Origin": f"http://{address.netloc}"}, {"photos": [0], "name": "a"}

    def get_status(path, body=None, headers=same_origin, prefix=address.path, encode=json.dumps):
        connection = http.client.HTTPConnection(address.netloc)
        method, content = ("POST", encode(body)) if body else ("GET", None)
        headers = headers | {"Content-Type": "application/json"}
        connection.request(method, prefix + path, content, headers)
        return connection.getresponse().status

    assert get_status("") == get_status("thumbnail/35", headers={}) == 200
    for prefix in "/", "/wrong/", "/static/page.js":
        assert get_status("", prefix=prefix) == 403
    assert get_status("", headers={"Host": f"other.example:{address.port}"}) == 403
    for headers in {}, {"Origin": "http://other.example"}:
        assert get_status("label", body, headers) == 403
    for path in "photo/36", "photo/-1", "static/../review.py":
        assert get_status(path) == 404
    assert get_status("label", {"photos": ["photos"], "name": "a"}) == 404
    assert get_status("label", {"photos": [0]}) == 400
    assert get_status("label", "[" * 400_000 + "]" * 400_000, encode=str) == 400
    assert not (tmp_path / "labels.csv").exists()
    assert not (tmp_path / ".labels.csv.review/thumbnails").exists()
