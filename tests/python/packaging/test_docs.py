"""The manual's examples run, its links lead somewhere, and its signatures are the registry's."""

import re
from pathlib import Path

import pytest

import registry

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[a-z]*/README.md")])


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """Each ```python block, padded so that its line numbers are those of the page."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.M | re.S)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def pages_with_examples():
    for page in PAGES:
        if code := "".join(examples(page)):
            marks = [pytest.mark.compiler] if "relax" in code else []
            yield pytest.param(page, id=name_of(page), marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_documented_signatures_are_those_of_the_registry():
    text = (ROOT / "docs/global-functions.md").read_text()
    listed = "\n".join(re.findall(r"^```text\n(.*?)^```", text, re.M | re.S))
    documented = {
        name: " ".join(signature.split()).replace("( ", "(")
        for name, signature in re.findall(r"^(ropewalk\.\w+)(\(.*(?:\n +\S.*)*)", listed, re.M)
    }
    public = [name for name in registry.names() if not name.startswith("ropewalk._")]
    assert documented == {name: registry.signature(name) for name in public}
