"""The manual's links, names and size."""

import re
from pathlib import Path

import pytest
from toolkit.options import parse_options

import kernelgraft
from kernelgraft import extend, kernels

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def is_whole(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\(([^)]+)\)", prose_of(page))
    return [link for link in links if not link.startswith("https://") and not is_whole(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# Is `x_y` here?\n[1](#is-x_y-here) [2](a.md#absent) [3](b.md)")
    assert broken_links(tmp_path / "a.md") == ["a.md#absent", "b.md"]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in MANUAL)))
    assert {*kernelgraft.__all__, *kernels.__all__, *extend.__all__} - words == set()


def test_every_option_of_the_example_is_on_its_page():
    options = {f"--{name.replace('_', '-')}" for name in vars(parse_options([]))}
    # The only one that grpo.py adds.
    options.add("--reply-length")
    assert options == set(re.findall(r"--[a-z][\w-]+", (ROOT / "docs/example.md").read_text()))


def test_the_manual_stays_short():
    assert len(MANUAL) <= 12
    assert sum(len(page.read_text().split()) for page in [ROOT / "README.md", *MANUAL]) <= 18_000
