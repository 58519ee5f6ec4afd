"""Links in the README, the changelog and the docs, and the pages that the source cites."""

import re

from snippets import PAGES, ROOT

INDEX = ROOT / "docs/README.md"


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def links_of(page):
    """Each relative link, as the path that it leads to and its anchor."""
    text = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_links_resolve():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in [*PAGES, INDEX, ROOT / "CHANGELOG.md"]
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page():
    listed = {path for path, _ in links_of(INDEX) if path.suffix == ".md"}
    assert listed == {page.resolve() for page in ROOT.glob("docs/*/*.md")}


def test_pages_that_the_source_cites_exist():
    cited = {
        name
        for folder in ("include", "src", "cli", "python", "bench")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".py")
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))
    }
    assert cited and not [name for name in cited if not (ROOT / name).exists()]
