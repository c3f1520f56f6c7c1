"""The examples on the core pages run, and the links between pages lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
CORE_PAGES = [
    "README.md",
    "docs/api.md",
    "docs/concepts.md",
    "docs/faults.md",
    "docs/guarantees.md",
    "docs/settings.md",
]
PAGES_THAT_SHOW_LOSSES = ["docs/faults.md", "docs/guarantees.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(page, example, id=f"{page}-{number}")
    for page in CORE_PAGES
    for number, example in enumerate(blocks(page, "python"), 1)
]


@pytest.mark.parametrize("page", CORE_PAGES)
def test_a_core_page_has_an_example(page):
    assert blocks(page, "python")


@pytest.mark.parametrize(("page", "example"), EXAMPLES)
def test_the_example_runs(page, example, tmp_path):
    for config in blocks(page, "toml"):  # the page tells its reader to save it
        (tmp_path / "spillq.toml").write_text(config)
    result = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    warnings = r"(buffer 'default': .*\n)*" if page in PAGES_THAT_SHOW_LOSSES else ""
    assert re.fullmatch(warnings, result.stderr), result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
