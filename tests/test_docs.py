"""The docs and recipes say what the code does."""

import json
import re
import runpy
from decimal import Decimal

import pytest

import agl_ray
from agl_ray.config.load import config_keys
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_shows_the_hello_agent_as_it_is():
    assert (ROOT / "recipes/hello/agent.py").read_text() in (ROOT / "README.md").read_text()


def test_every_config_key_is_listed_with_its_default_and_meaning():
    listed = re.findall(r"^\| `([a-z_.]+)` \| (\S+) \| (.*) \|$", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
    assert listed == [
        (
            key,
            "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', ""),
            field.description,
        )
        for key, field in config_keys()
    ]


def test_every_public_name_is_documented():
    named = set(re.findall(r"\bagl\.(\w+)", "".join(page.read_text() for page in PAGES)))
    assert named == set(agl_ray.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings


@pytest.mark.parametrize(
    ("text", "number"),
    [("2+2=4\n#### 4", "4"), ("#### 1\n#### $1,200.00.", "1200"), ("####-3 apples", "-3"), ("It is 4.", None)],
)
def test_the_gsm8k_recipe_reads_the_last_marked_number(text, number):
    final_number = runpy.run_path(str(ROOT / "recipes/gsm8k/agent.py"))["final_number"]
    assert final_number(text) == (number and Decimal(number))
