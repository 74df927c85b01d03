"""The servers of the proxy benchmark, each with an engine that answers at once: ours | engine, then PORT and FOLDER."""

import sys
from contextlib import suppress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_IDS, REPLY_IDS = list(range(1000, 1050)), [*range(2000, 2031), 2]


def serve_ours(port: int, folder: str) -> None:
    """All of `agl serve`, on Ray. Only the replica's engine is replaced."""
    from scripted import script_engine

    from agl_ray.cli.serve import serve_swarm

    script_engine(lambda sampling: REPLY_IDS)
    with suppress(KeyboardInterrupt):
        serve_swarm(None, [f"model.name={MODEL}", f"run.dir={folder}"], "127.0.0.1", port)


def serve_engine(port: int) -> None:
    """What vLLM would answer to the peer's gateway."""
    import json

    from aiohttp import web

    logprobs = [{"token": "word", "logprob": -1.0} for _ in REPLY_IDS]
    message = {"role": "assistant", "content": "word " * 31}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "token_ids": REPLY_IDS}
    body = json.dumps({"choices": [choice | {"logprobs": {"content": logprobs}}], "prompt_token_ids": PROMPT_IDS})

    async def complete(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(text=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


if __name__ == "__main__":
    serve_ours(int(sys.argv[2]), sys.argv[3]) if sys.argv[1] == "ours" else serve_engine(int(sys.argv[2]))
