"""The dashboard's routes, and its page in real Chromium."""

import asyncio
import math
import shutil
from contextlib import closing

import httpx
import pytest
import yaml

import agl_ray as agl
from agl_ray.dashboard import MOST_POINTS, dashboard_app
from agl_ray.model.pieces import token_texts
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.view import FolderView
from agl_ray.store import SqliteLightningStore
from agl_ray.store.routes import store_app
from agl_ray.utils.http import HttpServer
from tests.support.configs import load_config
from tests.support.runs import AGL, started, wait_until
from tests.support.scripted import earning, play_step, record

MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'
TASKS = ["100% café", MARKUP, "broken"]
TIMES = {"sample": 4, "learn": 5, "publish": 1, "step": 10, "agents": 1, "decode": 3, "forward_backward": 5}


def play(task, member):
    asked = [{"role": "user", "content": task}]
    tool = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "<b>sky</b>"}'}}
    reply = {"role": "assistant", "content": "", "tool_calls": [tool]}
    second = record(2, [*asked, reply, {"role": "tool", "content": "It is blue."}], f"reply {member} {MARKUP}")
    spans = [agl.emit_annotation({"odd": math.nan}, propagate=False), *earning(float(member))]
    return [record(1, asked, "look", reply=reply), second], f"ValueError: {MARKUP}" if task == "broken" else spans


async def write_run(path, model, steps):
    run = RunFolder(path)
    with run.claim(), closing(SqliteLightningStore(run.store)) as store:
        run.config.write_text(yaml.safe_dump(load_config({"model": {"name": str(model)}}).model_dump()))
        for step in range(1, steps + 1):
            metrics = {"train/reward": step / 10, f"train/parts/{MARKUP}": 1.0, "restarts/worker": 1}
            metrics |= {f"time/{name}_s": seconds / 10 for name, seconds in TIMES.items()}
            await play_step(store, run.id, step, TASKS, play, metrics=metrics)
            run.log_step({"step": step} | metrics)
        run.write_summary("done")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("runs")
    for name, steps in (("first", 10), ("second", 2)):
        asyncio.run(write_run(folder / name, tiny(), steps))
    return folder


@pytest.fixture(scope="module")
def url(runs):
    server = HttpServer(
        dashboard_app([FolderView(runs / "first"), FolderView(runs / "second")], None), "127.0.0.1", 0, "test"
    )
    yield server.url
    server.stop()


def get(url, route, **query):
    return httpx.get(f"{url}/dashboard/api/{route}", params=query, trust_env=False)


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({}, 60),
        ({"run": "second"}, 12),
        ({"step": 3}, 6),
        ({"status": "failed"}, 20),
        ({"mode": "val"}, 0),
        ({"min_reward": 0.5}, 20),
        ({"max_reward": 0, "step": 1}, 2),
        ({"text": "0% CAFé"}, 20),
        ({"text": "reply 1", "status": "succeeded"}, 20),
        ({"text": "is blue"}, 60),
        ({"text": "ValueError"}, 20),
        ({"text": "1_0"}, 0),
        *(({"text": word}, 0) for word in ("content", "role", "assistant", "33", "ro-", 'error":')),
        ({"text": "onerror", "text_in": "task"}, 20),
        ({"text": "café", "text_in": "reply"}, 0),
        ({"text": "reply 0", "text_in": "reply"}, 30),
        ({"text": "onerror", "text_in": "error"}, 20),
        ({"text": "' OR 1=1 --"}, 0),
    ],
)
def test_rollouts_are_filtered(url, query, count):
    assert get(url, "rollouts", **query).json()["count"] == count


def test_pages_hold_each_rollout_once_and_the_newest_first(url):
    first = get(url, "rollouts").json()
    second = get(url, "rollouts", **first["next"]).json()
    rows = first["rollouts"] + second["rollouts"]
    assert len({row["rollout_id"] for row in rows}) == 60 and second["next"] is None
    assert [row["step"] for row in rows] == [step for step in range(10, 0, -1) for _ in range(6)]


@pytest.mark.parametrize("key", ["reward", "advantage"])
@pytest.mark.parametrize("sign", ["", "-"])
def test_sorted_pages_hold_each_rollout_once_and_those_without_a_value_last(url, key, sign):
    first = get(url, "rollouts", sort=sign + key).json()
    rows = first["rollouts"] + get(url, "rollouts", sort=sign + key, **first["next"]).json()["rollouts"]
    values = [row[key] for row in rows]
    known = sorted((value for value in values if value is not None), reverse=bool(sign))
    assert len({row["rollout_id"] for row in rows}) == 60 and values == known + [None] * (60 - len(known))


@pytest.mark.anyio
async def test_the_filter_uses_the_total_of_step_rewards_and_not_the_last(store):
    await store.open_batch("run", 1, "train", ["task"], 1, agl.RolloutConfig(), 0)
    rollout = await store.dequeue_rollout()
    ids = rollout.rollout_id, rollout.attempt.attempt_id
    for value in (0.5, 0.25):
        number = await store.get_next_span_sequence_id(*ids)
        await store.add_call(*ids, record(number, [{"role": "user", "content": "go"}], "on"))
        await store.append_spans(*ids, earning(value, call=f"chatcmpl-{ids[1]}-{number}"))
    await store.finish_attempt(*ids, "succeeded")
    assert [row["reward"] for row in (await store.find_rollouts(min_reward=0.7))["rollouts"]] == [0.75]


def test_an_episode_has_each_message_once_and_the_text_of_each_token(url, tiny):
    name = get(url, "rollouts", text="café").json()["rollouts"][0]["rollout_id"]
    episode = get(url, "episode", id=name).json()
    assert [[each["role"] for each in call["messages"]] for call in episode["calls"]] == [["user"], ["tool"]]
    assert (episode["reward"], episode["advantage"]) == (1, [0.5])
    assert episode["calls"][0]["pieces"] == token_texts(str(tiny()), [7, 8])
    assert episode["spans"][0]["attributes"]["odd"] == "NaN"
    assert [(each["step"], each["mean"]) for each in get(url, "same-task", id=name).json()] == [
        (step, 0.5) for step in range(1, 11)
    ]


@pytest.mark.parametrize("text", ["hello there", "naïve 日本 🙂<|im_end|>", " a\n\nb"])
def test_the_texts_of_tokens_add_up_to_the_reply(tiny, text):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(tiny() / "tokenizer.json")).encode(text).ids
    pieces = token_texts(str(tiny()), ids)
    assert (len(pieces), "".join(pieces)) == (len(ids), text)
    assert token_texts("no/such-model", ids) is None


@pytest.mark.parametrize(
    ("route", "query", "status", "said"),
    [
        ("rollouts", {"step": "x"}, 400, "step:"),
        ("rollouts", {"min_reward": "nan"}, 400, "min_reward:"),
        ("rollouts", {"text": "x" * 1001}, 400, "1000 characters"),
        ("rollouts", {"run": "third"}, 404, "only first, second"),
        ("episode", {"id": "ro-0"}, 404, "no rollout"),
        ("nothing", {}, 404, "no such route"),
    ],
)
def test_a_bad_request_gets_a_reason(url, route, query, status, said):
    response = get(url, route, **query)
    assert response.status_code == status and said in response.json()["detail"]


def test_only_the_pages_own_files_are_served_and_no_other_site_may_read(url):
    with httpx.Client(base_url=url, trust_env=False) as web:
        assert "default-src 'self'" in web.get("/").headers["content-security-policy"]
        assert web.get("/dashboard/..%2Froutes.py").status_code == 404
        for header in ({"Origin": "http://other.invalid"}, {"Host": "other.invalid"}):
            assert web.get("/dashboard/api/runs", headers=header).status_code == 403


def test_a_store_shows_its_runs_and_thins_a_long_curve(store):
    async def fill():
        await play_step(store, "long", 1, ["a"], play, metrics={"train/reward": 1})
        for step in range(2, 1001):
            await store.commit_step("long", step, {"train/reward": step}, {})
        await store.enqueue_rollout("of no run")

    asyncio.run(fill())
    server = HttpServer(store_app(store), "127.0.0.1", 0, "test")
    try:
        assert get(server.url, "runs").json() == ["long", "all rollouts"]
        curve = get(server.url, "curves").json()["curves"]["train/reward"]
        assert len(curve) <= MOST_POINTS and (curve[0], curve[-1]) == ([3, 2], [1000, 1000])
        assert get(server.url, "rollouts", run="all rollouts").json()["rollouts"][0]["task"] == "of no run"
        assert get(server.url, "health").json()["rollouts"] == {"succeeded": 2, "queuing": 1}
    finally:
        server.stop()


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium."
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        assert not faults


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect(locator)


def holds_no_markup(page):
    return not page.evaluate("window.hacked") and not page.locator("main :is(img, script, pre b)").count()


@pytest.mark.full
def test_the_keyboard_leads_from_a_curve_to_a_step_a_group_and_a_task(page, url):
    page.goto(url)
    expect(page.locator(".findings")).to_contain_text("agent_errors")
    expect(page.locator(".budget tr", has_text="forward and backward")).to_contain_text("50%")
    assert holds_no_markup(page)
    while page.evaluate("document.activeElement.tagName") != "svg":
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".legend").first).to_have_text("step 9train 0.9")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(6)
    page.get_by_label("Text").fill("café")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="9 train").first.press("Enter")
    expect(page.locator("article > p")).to_contain_text(["advantage: 0.5", "advantage: -0.5"])
    page.get_by_role("link", name="early and late").press("Enter")
    expect(page.locator("article option:checked")).to_contain_text(["step 1,", "step 10,"])


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_an_episode_is_shown_as_text_with_its_tokens_shaded(page, url, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{url}/#/rollouts?text=onerror&status=succeeded")
    page.locator("tbody tr", has_text="<img").last.get_by_role("link").first.wait_for()
    assert holds_no_markup(page)
    page.locator("tbody a").first.click()
    expect(page.locator(".message pre").first).to_have_text(MARKUP)
    expect(page.locator(".tool")).to_have_text('calls look{"at": "<b>sky</b>"}')
    assert holds_no_markup(page)
    likely, unlikely = page.locator("pre.tokens span").evaluate_all("all => all.map(s => s.style.cssText)")[:2]
    assert (likely, unlikely) == ("--shade: 2%;", "--shade: 100%;")
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 50) == (scheme == "dark")


@pytest.mark.full
def test_the_printed_link_opens_the_page_and_nothing_else_does(page, runs, tmp_path):
    with started([*AGL, "dashboard", runs / "first", "--port", 0], log := tmp_path / "log"):
        link = wait_until(lambda: log.read_text().partition(" at ")[2].strip())
        assert get(link.partition("/?")[0], "runs").status_code == 401
        page.goto(link)
        expect(page.locator("figure").first).to_be_visible()
        assert "token" not in page.url


@pytest.mark.full
def test_runs_are_compared_and_a_new_step_appears_by_itself(page, runs, tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "secret")
    live = RunFolder(shutil.copytree(runs / "second", tmp_path / "live"))
    with started([*AGL, "dashboard", live.path, runs / "first", "--port", 0], log := tmp_path / "log") as process:
        page.goto(wait_until(lambda: log.read_text().partition(" at ")[2].strip()))
        page.get_by_label("AGL_TOKEN").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_role("checkbox", name="first").check()
        expect(page.locator("figure").first.locator("polyline")).to_have_count(2)
        with live.claim():
            live.log_step({"step": 11, "train/reward": 0.125})
            expect(page.locator(".legend").first).to_contain_text("live train 0.125")
            expect(page.locator("tr", has_text="driver")).to_contain_text("up")
        process.terminate()
        assert process.wait(30) == 0, log.read_text()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
