"""Runs a coding CLI against the real proxy, and prints what was recorded. Both must be inside one sandbox.

python -m tests.support.coding_cli SCRIPT MODEL_FOLDER WORK_FOLDER REPLY...
"""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.store import SqliteLightningStore
from tests.support.episodes import saying, start_episode


async def main(script, model, work, *replies):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the CLI must have no network"
    tokenizer, store = AutoTokenizer.from_pretrained(model), SqliteLightningStore(Path(work).parent / "store.db")
    async with start_episode(store, Path(model), saying(tokenizer, *replies), max_tokens=400) as one:
        env = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"]}
        for vendor in ("OPENAI", "ANTHROPIC"):
            env |= {f"{vendor}_BASE_URL": one.url, f"{vendor}_API_KEY": "unused", f"{vendor}_MODEL": "tiny"}
        done = await agl.run_command([script, "Write the answer to answer.txt."], cwd=work, env=env, timeout=300)
        calls = [
            {"prompt": tokenizer.decode(each.call.prompt_ids), "forked": each.forked} for each in await one.calls()
        ]
        ending = {"code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
        print(json.dumps(ending | {"calls": calls, "notices": await one.notices()}))
    store.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
