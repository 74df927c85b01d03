"""The dashboard in real Chromium: validation, comparisons, settings, narrow screens, and a real run while it trains."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import agl_ray as agl
from agl_ray.dashboard import dashboard_app
from agl_ray.runs.view import FolderView
from agl_ray.utils.http import HttpServer
from tests.integration.test_compare import STEPS
from tests.integration.test_dashboard import expect, page, runs, url  # noqa: F401
from tests.support.runs import AGL, started, wait_until, write_project
from tests.support.validated import solving, write_validated_run

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.full


@contextmanager
def serving(*folders):
    server = HttpServer(dashboard_app(list(map(FolderView, folders)), None), "127.0.0.1", 0, "test")
    try:
        yield server.url
    finally:
        server.stop()


@pytest.fixture(scope="module")
def validated(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("validated")
    a = asyncio.run(write_validated_run(folder / "a", tiny(), STEPS))
    b = asyncio.run(write_validated_run(folder / "b", tiny(), {0: solving(range(20), range(20))}, "train.lr=0.5"))
    with serving(a, b) as address:
        yield address


def test_the_overview_states_validation_before_and_after_by_source(page, validated):
    page.goto(validated)
    rows = page.locator(".validation tbody tr")
    expect(rows).to_contain_text(["All0.35 [0.221, 0.505]0.375", "hr0.2 ", "shop0.5 "])
    expect(rows.first).to_contain_text("within noise")
    expect(page.locator("figure", has_text="Source: hr").locator(".error-bar")).to_have_count(3)
    rows.get_by_role("link", name="shop").click()
    expect(page.locator("main")).to_contain_text("60 rollouts")


def test_two_steps_or_runs_are_compared_task_by_task_and_by_their_settings(page, validated):
    page.goto(f"{validated}/#/compare?run=a")
    expect(page.locator(".figures tbody tr")).to_contain_text(["better", "better", "within noise", "right", "tidy"])
    page.locator(".worse").get_by_role("link", name="Side by side").click()
    expect(page.locator("article h2")).to_have_text(["a, step 0", "a, step 2"])
    expect(page.locator("article > p")).to_contain_text(["reward 1", "reward 0"])
    page.locator("#run").select_option("b")
    expect(page.locator("main")).to_contain_text("only one score")
    page.get_by_label("A is").select_option("a")
    expect(page.locator(".better tbody tr")).to_have_count(12)
    page.get_by_role("link", name="How their settings differ").click()
    expect(page.locator(".differences tbody tr")).to_have_text(["train.lr0.50.000001"])


def test_the_list_sorts_and_keeps_its_place_and_its_filters(page, url):
    page.set_viewport_size({"width": 1200, "height": 500})
    page.goto(f"{url}/#/rollouts?run=first&mode=train")
    for order, first in (("highest", "1"), ("lowest", "0")):
        page.locator("#sort-reward").click()
        expect(page.locator("main .quiet")).to_contain_text(f"the {order} reward first")
        expect(page.locator("td[data-head^=Reward]").first).to_have_text(first)
    (link := page.locator("tbody tr").nth(44).get_by_role("link").first).click()
    expect(page.locator(".conversation")).to_be_visible()
    page.go_back()
    expect(link).to_be_in_viewport()
    expect(link).to_be_focused()
    page.locator("#run").select_option("second")
    expect(page.locator("main .quiet")).to_have_text("12 rollouts, the lowest reward first.")
    expect(page.get_by_label("Mode")).to_have_value("train")


def test_a_phone_shows_the_reward_and_a_tap_opens_the_step_under_it(page, url):
    phone = page.context.browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True)
    phone.goto(url)
    box = (plot := phone.locator("figure svg").first).bounding_box()
    plot.tap(position={"x": box["width"] * (56 + 450 / 9) / 520, "y": 40})
    expect(phone.get_by_label("Step", exact=True)).to_have_value("2")
    reward = phone.locator("td[data-head=Reward]").first.bounding_box()
    assert reward["x"] + reward["width"] <= 390 >= phone.evaluate("document.documentElement.scrollWidth")


def test_the_keyboard_reads_a_tokens_probability_and_a_bad_address_is_mended(page, url):
    page.goto(f"{url}/#/rollouts?run=first&step=abc&status=failed")
    expect(page.get_by_role("alert")).to_contain_text("step:")
    expect(page.locator("tbody tr")).to_have_count(20)
    page.locator("tbody a").first.click()
    expect(page.locator("pre.error")).to_contain_text("ValueError")
    expect(page.get_by_role("alert")).to_be_hidden()
    while page.evaluate("document.activeElement.className") != "tokens":
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".readout:visible")).to_contain_text("token 8, probability 0.00248")


def test_equal_curves_both_show_and_a_legend_says_where_its_value_is_from(page, url):
    page.goto(f"{url}/#/overview?run=first&with=second")
    figure = page.locator("figure").first
    expect(figure.locator(".legend")).to_contain_text("second train 0.2 at step 2")
    assert figure.locator("polyline").evaluate_all("all => all.map(line => line.getAttribute('stroke-width'))") == [
        "4",
        "2",
    ]


def test_a_rollout_that_a_stop_cancelled_says_so(page, tmp_path, tiny):
    def write():
        folder = asyncio.run(write_validated_run(tmp_path / "run", tiny(), {}))
        store, run_id = agl.SqliteLightningStore(folder / "store.db"), FolderView(folder).run_id
        asyncio.run(store.open_batch(run_id, 0, "val", ["a"], 1, agl.RolloutConfig(), 0))
        asyncio.run(store.discard_unfinished_steps(run_id))
        store.close()
        return folder

    with ThreadPoolExecutor(1) as thread, serving(thread.submit(write).result()) as address:  # Playwright has this loop
        page.goto(f"{address}/#/rollouts")
        expect(page.locator("tbody tr")).to_contain_text("The run stopped before this batch was used")


def test_a_ppo_run_is_followed_while_it_trains(page, tmp_path, tiny):
    command = [*AGL, "train", write_project(tmp_path, tiny(), "TwoTurns"), "algorithm.name=ppo", "train.steps=10000"]
    with started(command, log := tmp_path / "log"):
        page.goto(wait_until(lambda: log.read_text().partition("Dashboard: ")[2].partition("\n")[0]))
        expect(page.locator("h1")).to_contain_text("running")
        wait_until(lambda: " reward " in log.read_text())
        expect(page.locator("tr", has_text="learner 0")).to_contain_text("up")
        page.get_by_label("Also plot").select_option("critic/explained_variance")
        expect(page.locator("figure", has_text="critic/explained_variance")).to_be_visible()
        expect(steps := page.locator("h1 small")).not_to_have_text(steps.inner_text())
        page.goto(page.url.partition("#")[0] + "#/rollouts?step=1&mode=train")
        page.locator("tbody a").first.click()
        expect(page.locator(".message .who")).to_contain_text(["user", "assistant", "user", "assistant"])
        expect(page.locator("main")).to_contain_text("advantage: for each token")
