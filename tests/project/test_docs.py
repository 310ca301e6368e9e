"""Whatever points into the manual arrives: its own links, and the pages that the code names."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def blocks_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub derives them from the headings."""
    blocks = blocks_of(page)
    titles = (blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = (token for block in blocks_of(page) for token in block.children or ())
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (parts.fragment and parts.fragment not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `guard`, again\n\n[a](#the-guard-again) [b](page.md#gone) ![c](gone.svg)\n\n"
        "| d |\n|---|\n| [e](gone.md) |\n\n```\n[f](in-code.md)\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.svg", "gone.md"]


def test_the_pages_that_the_code_names_exist():
    folders = ("hf_safe_save", "benchmarks", "examples", "scripts")
    sources = (path.read_text(encoding="utf-8") for name in folders for path in (ROOT / name).rglob("*.py"))
    named = {page for source in sources for page in re.findall(r"\bdocs/[\w/]+\.md", source)}
    assert named
    assert [page for page in named if not (ROOT / page).is_file()] == []
