"""Whole runs with images: their tasks, SFT, exports, commands and dashboard."""

import asyncio
import json
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from openai import AsyncOpenAI
from peft import PeftModel
from transformers import AutoProcessor

import agl_ray as agl
from agl_ray.cli.export import export_run
from agl_ray.config.sources import FIRST_HELD_OUT_SEED, load_data
from agl_ray.config.tasks import with_images_as_urls
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError
from agl_ray.types.images import bytes_of
from tests.e2e.test_host import client_of, reply
from tests.integration.test_dashboard import expect, page  # noqa: F401
from tests.integration.test_dashboard_pages import serving
from tests.integration.test_dev_and_eval import run
from tests.integration.test_exports import load
from tests.support.agents import share_of_letters
from tests.support.configs import load_config
from tests.support.runs import AGL, ROOT, read_lines, write_project
from tests.support.seeing import FAMILIES, opened, picture, plain_seeing_logprobs, plain_seeing_model, user
from tests.support.upstream import upstream

# ruff: noqa: F811 (the fixture)
pytestmark = pytest.mark.slow
TASKS = [{"image": picture(1)}, {"image": picture(2, (16, 40))}]
LATER = picture(3)
ONE_TILE = "images.processor={do_image_splitting: false}"


@agl.rollout
async def looks(task, llm):
    messages = []
    async with AsyncOpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        for url in (task["image"], LATER):
            messages.append(user(url, "hello there"))
            response = await client.chat.completions.create(model=llm.model, messages=messages)
            messages.append({"role": "assistant", "content": response.choices[0].message.content})
    return share_of_letters(messages[1]["content"] + messages[3]["content"])


@pytest.fixture
def train(fit, seeing):
    def train(*overrides, family="idefics3", tasks=TASKS, **options):
        return asyncio.run(fit(looks, f"model.name={seeing(family)}", *overrides, tasks=tasks, **options))

    return train


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", [ONE_TILE, "images.train_tower=true"]),
        ("idefics3", [ONE_TILE, "model.lora_rank=4"]),
        *(
            pytest.param(each, [f"model.lora_rank={r}"], marks=pytest.mark.full)
            for each in FAMILIES[1:]
            for r in (0, 4)
        ),
    ],
)
def test_a_resumed_run_exports_the_model_that_it_validated(train, exported, seeing, tmp_path, family, settings):
    for steps in (1, 2):
        *_, step = train(*settings, "train.lr=1e-2", f"train.steps={steps}", family=family, val=TASKS)
        assert step["policy/logprob_gap"] < 1e-4 and step["train/updated"] == 1 and step["images/distinct"] == 3
    with closing(sqlite3.connect(tmp_path / "run/store.db")) as db:
        assert db.execute("SELECT count(*) FROM images").fetchone() == (3,)
        assert not any(url.split(",")[1][-60:] in line for line in db.iterdump() for url in (TASKS[0]["image"], LATER))

    export_run(tmp_path / "run", tmp_path / "model", None)
    models = [plain_seeing_model(tmp_path / "model")]
    if "model.lora_rank=4" in settings:
        export_run(tmp_path / "run", None, None, adapter=tmp_path / "adapter")
        models.append(
            PeftModel.from_pretrained(plain_seeing_model(seeing(family)), tmp_path / "adapter").merge_and_unload()
        )
        models[-1].name_or_path = tmp_path / "adapter"  # where its processor is read from
    rollout = [each for each in exported() if each["mode"] == "val"][-1]
    call = rollout["calls"][1]
    assert call["version"] == 2 and rollout["task"] in TASKS
    urls = [each["url"] for digest in call["images"] for each in rollout["images"] if each["digest"] == digest]
    for model in models:
        with torch.no_grad():
            logprobs = plain_seeing_logprobs(model, call["prompt_ids"], call["output_ids"], urls)
        np.testing.assert_allclose(logprobs, call["logprobs"], atol=2e-3)
        if family != "qwen3_vl":
            processor, first = AutoProcessor.from_pretrained(model.name_or_path, backend="pil"), rollout["calls"][0]
            asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "hello there"}]}]
            text = processor.apply_chat_template(asked, add_generation_prompt=True)
            ids = processor(text=text, images=[[opened(urls[0])]], add_special_tokens=False)["input_ids"][0]
            assert list(ids) == first["prompt_ids"]


def write_rows(file, rows):
    import datasets

    (dataset := datasets.Dataset.from_list(rows)).to_parquet(file)
    return dataset


def test_the_images_of_a_tables_rows_become_data_urls(tmp_path):
    row = {"one": opened(LATER), "many": [opened(LATER)] * 2, "raw": bytes_of(LATER), "text": "hello"}
    dataset = write_rows(tmp_path / "tasks.parquet", [row])
    for tasks in (load_data("data.train", str(tmp_path / "tasks.parquet")), with_images_as_urls(dataset)):
        task = json.loads(json.dumps(tasks[0]))
        assert task["text"] == "hello" and task["raw"] == LATER
        assert {opened(url).tobytes() for url in (task["one"], *task["many"])} == {opened(LATER).tobytes()}
    assert with_images_as_urls(dataset.with_transform(lambda rows: {"width": [rows["one"][0].width]}))[0] == {
        "width": 40
    }


def test_a_table_that_does_not_name_its_images_type_gives_data_urls_too(tmp_path):
    import pandas

    pandas.DataFrame([{"images": [{"bytes": bytes_of(LATER), "path": "a.png"}]}]).to_parquet(tmp_path / "tasks.parquet")
    assert load_data("data.train", str(tmp_path / "tasks.parquet"))[0] == {"images": [LATER]}


@pytest.mark.full
def test_a_teacher_sees_the_images_and_one_with_another_processor_is_refused(train, seeing, tmp_path):
    settings = "algorithm.name=distill", f"teacher.name={shutil.copytree(seeing(), tmp_path / 'teacher')}"
    assert abs(train(*settings)[-1]["teacher/kl"]) < 1e-4
    (file := tmp_path / "teacher/preprocessor_config.json").write_text(file.read_text().replace("32", "16"))
    with pytest.raises(InputError, match="makes other tokens of an image"):
        train(*settings, name="other")


@pytest.mark.full
def test_sft_trains_on_exported_chats_and_on_a_column_of_images(train, exported, seeing, tmp_path):
    train(val=None)
    export_run(tmp_path / "run", None, None, chats=tmp_path / "chats.jsonl")
    export_run(tmp_path / "run", None, tmp_path / "rollouts.parquet")
    assert load("parquet", tmp_path / "rollouts.parquet")[0]["images"] == exported()[0]["images"] != []
    chats = read_lines(tmp_path / "chats.jsonl")[:2]
    assert chats[0]["messages"][2] == user(LATER, "hello there")
    assert train("algorithm.name=sft", tasks=chats, name="again")[-1]["images/distinct"] >= 2

    asked = {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "hello"}]}
    messages = [asked, {"role": "assistant", "content": [{"type": "text", "text": "there"}]}]
    write_rows(tmp_path / "sft.parquet", [{"messages": messages, "images": [opened(LATER)]}])
    (step,) = train("algorithm.name=sft", tasks=load_data("data.train", str(tmp_path / "sft.parquet")), name="column")
    (call,) = exported("column")[0]["calls"]
    with torch.no_grad():
        plain = plain_seeing_logprobs(plain_seeing_model(seeing()), call["prompt_ids"], call["output_ids"], [LATER])
    assert step["train/loss"] == pytest.approx(-plain.mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (["images.processor={do_splitting: false}"], "has no 'do_splitting'. It has .*do_image_splitting"),
        (["images.processor={max_image_size: {longest_edge: 8}}"], "fixed by this model's vision tower"),
        (["images.train_tower=true", "model.lora_rank=4"], "Leave one of them out"),
        (["images.hosts=[https://example.com/]"], "should be a host"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(seeing, settings, why):
    with pytest.raises(InputError, match=why):
        RunSpec(load_config({"model": {"name": str(seeing())}}, settings)).check_images()


@pytest.mark.full
def test_the_screen_recipe_pays_for_each_red_button_that_is_named(tmp_path):
    from recipes.screen.screens import CENTRES, draw_screens

    screens = {each.url: each.target for seed in range(40) for each in draw_screens(FIRST_HELD_OUT_SEED + seed, 3)}
    for image in map(opened, screens):
        assert sum((255, 0, 0) in {image.getpixel((x + right, y)) for right in range(38)} for x, y in CENTRES) == 1

    def score(agent):
        with upstream(
            reply=lambda body: f" {screens[body['messages'][-1]['content'][0]['image_url']['url']]}."
        ) as seer:
            hosted = "--hosted", "hosted_vllm/m", "--api-base", seer.url, "--out", tmp_path / agent
            shown = run("eval", ROOT / "configs/screen.yaml", f"agent={ROOT}/recipes/screen/agent.py:{agent}", *hosted)
        return float(re.search(r"Mean reward ([\d.]+)", shown.stdout)[1])

    assert len(screens) == 120 and score("click") == 1 and score("click_on_shuffled") < 0.3


@pytest.mark.full
def test_dev_prints_a_mark_for_each_image(seeing, tmp_path):
    config = write_project(tmp_path, seeing(), tasks=TASKS)
    shown = run("dev", config, f"agent={__name__}:looks", "-n", 1)
    assert shown.exit_code == 0 and "user: [image " in shown.stdout and "base64" not in shown.stdout


@pytest.mark.full
def test_host_and_the_dashboard_show_what_training_saw(train, exported, tmp_path, request):
    train(ONE_TILE, "sampler.val_temperature=0", val=TASKS[:1])
    validated = [each for each in exported() if each["mode"] == "val"][-1]["calls"][0]
    with client_of([*AGL, "host", tmp_path / "run"], tmp_path / "log") as client:
        response = reply(client, [user(TASKS[0]["image"], "hello there")])
    assert response.choices[0].message.content == validated["text"]
    assert response.usage.prompt_tokens == len(validated["prompt_ids"])
    page = request.getfixturevalue("page")  # only now, since it runs an event loop
    with serving(tmp_path / "run") as url:
        page.goto(f"{url}/#/rollouts?mode=val")
        page.locator("tbody a").first.click()
        expect(pictures := page.locator(".conversation img")).to_have_count(2)
        page.wait_for_load_state()
        assert pictures.evaluate_all("all => all.map(each => [each.src, each.naturalWidth])") == [
            [TASKS[0]["image"], 40],
            [LATER, 40],
        ]
