"""The manual's examples run, its links lead somewhere, and it lists the whole API."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

import yolo_kernels as yk
from tests.support.builds import ROOT
from tests.support.examples import examples_of, run_page
from yolo_kernels import detection

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, data, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        count = process.submit(run_page, page, data.absolute(), tmp_path).result()
    assert count == page.read_text().count("```py")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


@pytest.mark.parametrize("module", [yk, yk.ops, yk.models, detection], ids=lambda module: module.__name__)
def test_the_api_page_has_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(module.__all__) <= words
