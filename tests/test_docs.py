"""The README's line numbers, and the links between the pages."""

import re

import pytest
from helpers import ROOT


@pytest.mark.parametrize("name", ["ppo_procgen_sar", "sac_dmc_sar", "sac_dmc_ear"])
def test_the_readme_has_the_lines_of_each_method(name):
    numbers = re.search(rf"\({name}.py\) \| (\d+), (\d+) and (\d+)", (ROOT / "README.md").read_text("utf-8")).groups()
    lines, method = (ROOT / f"{name}.py").read_text("utf-8").splitlines(), name[-3:].upper()
    for number, text in zip(numbers, (f"{method}'s equations", f"class {method}(", "def train("), strict=True):
        assert text in lines[int(number) - 1]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_between_pages_leads_somewhere():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text("utf-8"))]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"
