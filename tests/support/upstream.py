"""A stand-in for a hosted model: an OpenAI-style server that echoes. It needs only the standard library."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}},
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        if server.failures:
            return self._send(server.failures.pop(), json.dumps({"error": {"message": "injected"}}))
        text = server.reply(body)
        message = {"role": "assistant", "content": text}
        if body.get("tools") and body["messages"][-1]["role"] == "user":
            call = {"id": "call-1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        head = {"id": f"chatcmpl-{len(server.requests)}", "created": 1, "model": body["model"]}
        if body.get("stream"):
            deltas = [{"index": 0, "delta": {"content": char}} for char in text]
            chunks = [head | {"object": "chat.completion.chunk", "choices": [delta]} for delta in deltas]
            events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
            return self._send(200, events + "data: [DONE]\n\n", "text/event-stream")
        usage = {"prompt_tokens": 2, "completion_tokens": len(text), "total_tokens": 2 + len(text)}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        if server.token_ids and body.get("return_token_ids"):
            whole["prompt_token_ids"], choice["token_ids"] = [1, len(body["messages"])], list(text.encode())
        self._send(200, json.dumps(whole))

    def _send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def upstream(token_ids=True, reply=lambda body: f"re: {body['messages'][-1]['content']}"):
    """Yields the server. `requests` holds the bodies, and statuses in `failures` are answered first."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.failures, server.token_ids, server.reply = [], [], token_ids, reply
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.entry = {"model_name": "m", "litellm_params": {"model": "hosted_vllm/real", "api_base": server.url}}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
