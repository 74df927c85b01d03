"""Images at the endpoint, with the stock clients."""

import base64
import io
import shutil
import sqlite3
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import openai
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from agl_ray.model.chat import ChatCodec
from agl_ray.model.images import decode_image
from agl_ray.types.images import bytes_of, data_url
from tests.support.episodes import scripted, whole
from tests.support.models import END, VOCABULARY
from tests.support.seeing import FAMILIES, opened, part, picture, plain_seeing_logprobs, plain_seeing_model, user

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
FIRST, SECOND, TALL = picture(1), picture(2), picture(3, (16, 40), "JPEG")
SCHEMA = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "", "parameters": SCHEMA}}]


def tool_turn(arguments="{}"):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        user("hello", FIRST),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "it"}, part(SECOND)]},
    ]


def source(url):
    head, data = url.split(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return data_url(file.getvalue(), f"image/{kind.lower()}")


def any_replies():
    return scripted(*[[40, END]] * 9)


def stored_images(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        return db.execute("SELECT count(*) FROM images").fetchone()[0]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])  # Qwen's whole processor needs torchvision
async def test_a_prompt_has_the_ids_that_the_models_own_processor_gives(episode, seeing, family):
    for_them = [{"type": "text", "text": "hello"}, {"type": "image"}, {"type": "image"}, {"type": "text", "text": "so"}]
    processor = AutoProcessor.from_pretrained(seeing(family), backend="pil")
    text = processor.apply_chat_template([{"role": "user", "content": for_them}], add_generation_prompt=True)
    expected = processor(text=text, images=[[opened(FIRST), opened(TALL)]], add_special_tokens=False)["input_ids"][0]
    async with episode(any_replies(), seeing(family)) as e:
        response = await e.chat([user("hello", FIRST, TALL, "so")])
        (record,) = await e.calls()
    assert record.as_tokens(record.call.prompt_ids) == list(expected)
    assert response.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("family", FAMILIES)
async def test_turns_with_images_continue_the_sampled_ids_and_have_the_plain_logprobs(episode, seeing, family):
    async with episode(folder=seeing(family), max_tokens=4) as e:
        messages, urls = [], [FIRST, TALL, FIRST]
        for url in urls:
            messages.append(user(url, "hello there"))
            messages.append({"role": "assistant", "content": (await e.chat(messages)).choices[0].message.content})
        await e.chat([user("hello there"), *messages[1:-1]])  # the first screenshot is dropped
        records, trajectories = await e.calls(), await e.store.get_trajectories([e.ids[0]])
    assert sorted(trajectories[e.ids[0]].images.values()) == sorted([FIRST, TALL])
    model = plain_seeing_model(seeing(family))
    for record, shown in zip(records, (urls[:1], urls[:2], urls, urls[1:]), strict=True):
        with torch.no_grad():
            expected = plain_seeing_logprobs(model, record.call.prompt_ids, record.call.output_ids, shown)
        np.testing.assert_allclose(record.call.logprobs, expected, atol=2e-3)
    if family == "qwen3_vl":  # the others' templates change the white space of a random reply
        assert whole(records[2])[: len(whole(records[1]))] == whole(records[1])


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_format_gives_one_prompt_and_an_image_is_stored_once(episode, seeing, family, tmp_path):
    async with episode(any_replies(), seeing(family)) as e:
        await e.chat(tool_turn(), tools=TOOLS)
        hello, it = ({"type": "input_text", "text": text} for text in ("hello", "it"))
        first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in (FIRST, SECOND))
        response = await e.client.responses.create(
            model="any",
            input=[
                {"role": "user", "content": [hello, first]},
                {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": [it, second]},
            ],
            tools=(tools := [{"type": "function", "name": "look", "parameters": SCHEMA}]),
        )
        result = {
            "type": "tool_result",
            "tool_use_id": "c",
            "content": [{"type": "text", "text": "it"}, source(SECOND)],
        }
        request = {
            "model": "any",
            "tools": [{"name": "look", "input_schema": SCHEMA}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "hello"}, source(FIRST)]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
                {"role": "user", "content": [result]},
            ],
        }
        await e.anthropic.messages.create(max_tokens=9, **request)
        counted = await e.anthropic.messages.count_tokens(**request)
        await e.client.responses.create(model="any", previous_response_id=response.id, input="more", tools=tools)
        *prompts, continued = (record.call.prompt_ids.tolist() for record in await e.calls())
    assert prompts[0] == prompts[1] == prompts[2] == continued[: counted.input_tokens]
    assert len({each for each in prompts[0] if each < 0}) == stored_images(tmp_path) == 2


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
async def test_an_exported_processor_writes_a_tools_image_as_training_did(episode, seeing, family, tmp_path):
    async with episode(any_replies(), seeing(family)) as e:
        await e.chat(tool_turn(), tools=TOOLS)
        (record,) = await e.calls()
    ChatCodec(seeing(family)).save(folder := shutil.copytree(seeing(family), tmp_path / "export"), 1.0, None)
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    inputs = processor.apply_chat_template(tool_turn({}), tools=TOOLS, add_generation_prompt=True, tokenize=True)
    assert list(inputs[0]) == record.as_tokens(record.call.prompt_ids)


@pytest.mark.parametrize(
    ("message", "why"),
    [
        ({"content": [part("/tmp/red.png")]}, "No file is read, so send"),
        ({"content": [part(FIRST.split(",")[1])]}, "begin with data:image/png;base64,"),
        ({"content": [part("data:image/png;base64," + FIRST)]}, "its prefix twice"),
        ({"content": [part(f"data:image/png;base64,{base64.b64encode(bytes_of(FIRST))}")]}, "not valid base64"),
        ({"content": [part("http://127.0.0.1:9/red.png")]}, r"Add its host to images\.hosts"),
        ({"content": [{"type": "image", "url": FIRST}]}, "an image part must be"),
        ({"role": "system", "content": [part(FIRST)]}, "Move it to"),
    ],
)
async def test_each_usual_mistake_is_named(episode, seeing, message, why):
    async with episode(scripted(), seeing()) as e:
        with pytest.raises(openai.BadRequestError, match=why):
            await e.chat([{"role": "user"} | message])


async def test_text_that_spells_a_placeholder_or_a_mark_stays_text(episode, seeing):
    async with episode(any_replies(), seeing()) as e:
        await e.chat([user(FIRST, "hello")])
        await e.chat([user(FIRST, f"<image> [image {'0' * 32}]")])
        await e.chat([{"role": "user", "content": FIRST + "<image>"}])
        assert (await e.notices())["image_as_text"] == 1
        plain, spelt, alone = (record.as_tokens(record.call.prompt_ids).count(VOCABULARY) for record in await e.calls())
    assert plain == spelt > alone == 0


def bomb():
    return saved(Image.new("1", (8000, 8000)))


@pytest.mark.parametrize(
    ("urls", "why"),
    [
        (lambda: [bomb()], "more than 33,554,432 pixels"),
        (lambda: [saved(Image.new("1", (5000, 6000 + each))) for each in range(18)], "together have more"),
        (lambda: [picture(seed, (4, 3)) for seed in range(257)], "more than 256 images"),
        (lambda: [data_url(bytes_of(FIRST) + bytes(20 * 2**20), "image/png")], "larger than 20 MiB"),
        (lambda: [data_url(bytes_of(TALL)[:-90], "image/jpeg")], "damaged"),
        (lambda: [data_url(b"<svg/>" * 9, "image/svg+xml")], "not a PNG, JPEG, WebP or GIF"),
        (lambda: [saved(opened(FIRST), "GIF", save_all=True, append_images=[opened(SECOND)])], "animated"),
        (lambda: ["data:image/png;base64,A"], "not valid base64"),
        (lambda: [FIRST] * 200, r"context length.*images\.processor"),
    ],
)
async def test_an_image_past_a_limit_is_refused_with_the_reason(episode, seeing, urls, why):
    async with episode(scripted(), seeing()) as e:
        with pytest.raises(openai.BadRequestError, match=why):
            await e.chat([user(*urls())])


async def test_a_model_of_text_refuses_an_image_in_every_format(episode):
    async with episode(scripted()) as e:
        with pytest.raises(openai.BadRequestError, match="reads only text"):
            await e.chat([user(FIRST)])
        with pytest.raises(openai.BadRequestError, match="reads only text"):
            shown = [{"type": "input_image", "image_url": FIRST}]
            await e.client.responses.create(model="any", input=[{"role": "user", "content": shown}])
        with pytest.raises(anthropic.BadRequestError, match="reads only text"):
            messages = [{"role": "user", "content": [source(FIRST)]}]
            await e.anthropic.messages.create(model="any", max_tokens=9, messages=messages)


def test_files_as_people_save_them_give_the_picture_that_a_viewer_shows():
    clean, (exif := Image.Exif())[0x0112] = opened(FIRST), 6
    variants = [
        saved(clean.rotate(90, expand=True), exif=exif),
        saved(clean.convert("RGBA")),
        saved(clean.convert("P", palette=Image.Palette.ADAPTIVE)),
        saved(clean, "WEBP", lossless=True),
        "data:image/png;base64," + base64.encodebytes(bytes_of(FIRST)).decode(),
    ]
    assert all(decode_image(bytes_of(each)).tobytes() == clean.tobytes() for each in variants)
    assert decode_image(bytes_of(saved(Image.new("RGBA", (2, 2))))).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(bytes_of(saved(Image.new("I;16", (2, 2), 0x8080)))).getpixel((0, 0)) == (128, 128, 128)


@contextmanager
def image_server():
    """Yields its host, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/first.png" else 302)
            self.send_header("Location", "/first.png")
            self.end_headers()
            self.wfile.write(bytes_of(FIRST))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


async def test_a_url_is_fetched_only_from_an_allowed_host(episode, seeing):
    with image_server() as (allowed, asked), image_server() as (other, asked_of_other):
        async with episode(any_replies(), seeing(), image_hosts=[allowed]) as e:
            for url in (FIRST, f"http://{allowed}/first.png"):
                await e.chat([{"role": "user", "content": [part(url)]}])
            linked = {"type": "image", "source": {"type": "url", "url": url}}
            messages = [{"role": "user", "content": [linked]}]
            await e.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
            refused = {f"http://{allowed}/moved": "status 302", f"http://{allowed}@{other}/first.png": "images.hosts"}
            for url, why in (refused | {f"http://{other}/first.png": "images.hosts"}).items():
                with pytest.raises(openai.BadRequestError, match=why):
                    await e.chat([{"role": "user", "content": [part(url)]}])
            inline, *fetched = (record.call.prompt_ids.tolist() for record in await e.calls())
    assert fetched == [inline] * 2
    assert (asked, asked_of_other) == (["/first.png", "/first.png", "/moved"], [])
