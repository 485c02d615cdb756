import re

import pytest
from commands import ROOT

from lightning_demo.options.job import METHODS, JobOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("options", [JobOptions, *METHODS.values()], ids=lambda options: options.title)
def test_the_reference_has_a_row_for_every_option(options):
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    section = next(text for text in page.split("\n## ") if text.lower().startswith(options.title.lower()))
    first_cells = "".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(options.names())


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(\w+\.md)\)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_pages_that_the_code_names_exist():
    folders = ("lightning_demo", "accelerate_plugin", "benchmarks", "examples")
    sources = [path.read_text(encoding="utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert set(re.findall(r"docs/(\w+\.md)", "\n".join(sources))) <= {page.name for page in PAGES}
