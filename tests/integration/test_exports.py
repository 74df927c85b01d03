"""What `agl export` writes, as `datasets` and the hub's own reader load it."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest

from agl_ray.cli.export import export_run
from agl_ray.runs.folder import RunFolder
from agl_ray.traces.views import as_chats
from agl_ray.types import InputError
from tests.integration.test_dashboard import write_run
from tests.support import agents

pytestmark = pytest.mark.slow


def load(kind, file, **options):
    import datasets

    return datasets.load_dataset(kind, data_files=str(file), split="train", cache_dir=file.parent / "cache", **options)


@pytest.fixture
def run(tmp_path, tiny):
    asyncio.run(write_run(tmp_path / "run", tiny(), 2))
    return tmp_path / "run"


def test_parquet_holds_what_json_lines_hold(run, tmp_path, exported):
    for _ in range(2):  # an earlier export is replaced
        export_run(run, None, file := tmp_path / "rollouts.PARQUET")
    rows = load("parquet", file).to_list()
    for row in rows:
        row["task"] = json.loads(row["task"])
        for call in row["calls"]:
            call["reward_parts"] = json.loads(call["reward_parts"])
    assert rows == exported() and len(rows) == 12


def test_a_chat_is_a_whole_conversation_with_its_tool_calls(run, tmp_path, capsys):
    export_run(run, None, None, chats=(file := tmp_path / "chats.jsonl"))
    assert "8 conversations (left out: 4 rollouts" in capsys.readouterr().out
    chats = load("json", file)
    assert list(chats["reward"]) == [0, 1] * 4
    assert [message["role"] for message in chats[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert chats[0]["messages"][1]["tool_calls"][0]["function"]["name"] == "look"


def test_a_format_that_is_not_written_is_refused(run, tmp_path):
    with pytest.raises(InputError, match=r"End the name in \.jsonl or \.parquet"):
        export_run(run, None, tmp_path / "rollouts.CSV")


def test_other_parquet_files_are_not_replaced(run, tmp_path):
    import pandas

    pandas.DataFrame({"task": ["mine"]}).to_parquet(file := tmp_path / "tasks.parquet")
    with pytest.raises(InputError, match="no earlier export"):
        export_run(run, None, file)


@pytest.mark.anyio
async def test_exported_chats_can_be_imitated_and_a_model_has_a_card(fit, tmp_path):
    from huggingface_hub import ModelCard

    from agl_ray.config.tasks import load_tasks
    from agl_ray.model.chat import ChatCodec
    from agl_ray.model.chat.conversations import as_calls

    steps = await fit(agents.TwoTurns, "command.env={KEY: secret}", val=["v"])
    export_run(tmp_path / "run", tmp_path / "model", None, chats=tmp_path / "chats.jsonl")
    chats = list(load_tasks("data.train", str(tmp_path / "chats.jsonl")))
    assert [len(as_calls(ChatCodec(fit.model), chat)) for chat in chats[:2]] == [2, 2]
    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.tags == ["agl-ray", "grpo"] and f"| 1 | {steps[1]['val/reward']:.3f} | 1 | 0 |" in card.text
    assert "secret" not in card.content and str(fit.model) not in card.content


@pytest.mark.anyio
async def test_an_earlier_checkpoint_can_be_exported(fit, tmp_path, monkeypatch):
    await fit(agents.letters, "train.steps=3", "train.save_every=1", "train.lr=1e-2")
    export_run(run := tmp_path / "run", tmp_path / "second", None, step=2)
    second, third = (folder / "model/model.safetensors" for folder in RunFolder(run).checkpoints.by_step().values())
    assert (tmp_path / "second/model.safetensors").read_bytes() == second.read_bytes() != third.read_bytes()
    assert "after step 2 " in (tmp_path / "second/README.md").read_text()
    with pytest.raises(InputError, match="has a checkpoint: 2, 3"):
        export_run(run, tmp_path / "first", None, step=1)
    with pytest.raises(InputError, match="goes with --model"):
        export_run(run, None, tmp_path / "rollouts.jsonl", step=2)

    for number, file in ((2, second), (3, third)):
        (file.parents[1] / "tinker.json").write_text(json.dumps({"sampler_path": f"tinker://weights/{number}"}))
    with pytest.raises(InputError, match="download tinker://weights/2"):
        export_run(run, tmp_path / "remote", None, step=2)
    (second.parents[1] / "tinker.json").unlink()

    def prune_then_copy(*paths, copy=shutil.copytree, **options):
        RunFolder(run).prune(keep=1)
        copy(*paths, **options)

    monkeypatch.setattr(shutil, "copytree", prune_then_copy)
    with pytest.raises(InputError, match="removed step-000002 while it was being read"):
        export_run(run, tmp_path / "pruned", None, step=2)
    assert not (tmp_path / "pruned").exists()


def test_an_exported_chat_gives_weight_only_to_the_replies_that_were_trained():
    def said(role, text):
        return {"role": role, "content": text}

    def call(messages, text):
        record = SimpleNamespace(messages=messages, answer=said("assistant", text), tools=[])
        record.call = SimpleNamespace(version=0, finish_reason="length" if text == "branch" else "stop")
        return record, "a turn"

    shots = [said("user", "1?"), said("assistant", "example"), said("user", "2?")]
    history = [*shots, said("assistant", "first"), said("user", "3?")]
    calls = [call(shots, "first"), call(history, "second"), call(history, "branch")]
    chats = as_chats(SimpleNamespace(calls_with_turns=lambda: calls), {})
    trained = [[each["content"] for each in chat["messages"][1::2] if each.get("weight", 1)] for chat in chats]
    assert trained == [["first", "second"], ["branch"]]
    cut = [each["content"] for chat in chats for each in chat["messages"] if each.get("finish_reason") == "length"]
    assert cut == ["branch"]
