import os
import shutil
import signal
from importlib.util import find_spec

import pytest
from hypothesis import settings

from benches.common.datasets import locate_data

pytest_plugins = ["support.commands"]

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True)
settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def skip_test(reason):
    (pytest.fail if os.environ.get("VEDUTA_REQUIRE_ALL_TESTS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    """A function that returns the path of a benchmark set, or skips the test if it is missing."""

    def find_benchmark_path(name):
        if not (path := locate_data(name)).exists():
            skip_test(f"needs {name} in the directory VEDUTA_DATA")
        return path

    return find_benchmark_path


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["VEDUTA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def siglip_directory(tmp_path_factory):
    from support import tiny_siglip

    return tiny_siglip.write_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not (path and find_spec("playwright")):
        skip_test("needs Chromium and playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
