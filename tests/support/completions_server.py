"""A fake /v1/completions server with options to imitate several real servers. Its answers are deterministic."""

import base64
import io
import json
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

OPENAI_FIELDS = {"model", "prompt", "max_tokens", "n", "seed", "temperature", "top_p", "logprobs"}
OPENAI_FIELDS |= {"presence_penalty", "frequency_penalty"}


@dataclass
class Server:
    tokenizer: object
    model_cards: list
    # The model's embedding matrix. If set, the server accepts `prompt_embeds` and looks up their token ids in it.
    embedding_table: object = None
    accepts_ids: bool = True
    returns_ids: bool = True
    only_openai_fields: bool = False
    always_adds_bos: bool = False
    applies_adapters: bool = True
    # Whether the returned log-probabilities are computed after temperature and top-p.
    processes_logprobs: bool = False
    start_time: float | None = None
    # If set, every answer is this text followed by the end token.
    answer_text: str | None = None
    # An optional hook, called with each recorded request body. If it returns (status, body, headers), the server sends
    # that instead of its normal response.
    intercept: object = None
    url: str = ""
    # The recorded bodies of completion requests. Requests with seed 0, the client's start-up checks, are not recorded.
    bodies: list = field(default_factory=list)
    authorizations: set = field(default_factory=set)

    def respond(self, path, body):
        if path == "/v1/models":
            return 200, {"data": self.model_cards}, {}
        if path == "/metrics" and self.start_time:
            return 200, f"process_start_time_seconds {self.start_time:.9e}\n", {}
        if path != "/v1/completions":
            return 404, "Not Found", {}
        if self.only_openai_fields and body.keys() - OPENAI_FIELDS:
            return 400, {"error": {"message": "Unknown field"}}, {}
        if isinstance(body["prompt"], list) and not self.accepts_ids:
            return 422, {"error": {"message": "The prompt must be a string"}}, {}
        if body["prompt"] is None and self.embedding_table is None:
            return 400, {"error": {"message": "No prompt"}}, {}
        if body["seed"]:
            self.bodies.append(body)
            if self.intercept and (response := self.intercept(body)):
                return response
        return 200, self.build_reply(body), {}

    def read_prompt(self, body):
        if body["prompt"] is None:
            embeddings = torch.load(io.BytesIO(base64.b64decode(body["prompt_embeds"])))
            distances, ids = (embeddings[:, None] - self.embedding_table).abs().amax(-1).min(-1)
            return ids.where(distances < 1e-5, -1).tolist()
        if isinstance(body["prompt"], list):
            return body["prompt"]
        adds_bos = self.always_adds_bos or body.get("add_special_tokens", True)
        return self.tokenizer.encode(body["prompt"], add_special_tokens=adds_bos)

    def build_reply(self, body):
        prompt = self.read_prompt(body)
        model = body["model"] if self.applies_adapters else ""
        name = next((card["id"] for card in self.model_cards[1:] if card["id"] == model), "base")
        generator = random.Random(str([name, prompt, body["temperature"] and body["seed"]]))
        text = self.answer_text or "".join(generator.choices("abcdefgh", k=generator.randint(4, 12)))
        ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
        reason, ids = "stop" if len(ids) <= body["max_tokens"] else "length", ids[: body["max_tokens"]]
        choice = {"text": self.tokenizer.decode(ids, skip_special_tokens=True), "finish_reason": reason}
        if self.returns_ids and body.get("return_token_ids"):
            choice["token_ids"] = ids
        if body.get("return_tokens_as_token_ids") and self.processes_logprobs:
            # Like vLLM, list the sampled token and then the top tokens. Tokens that top-p excludes get -9999.
            top_logprobs = {ids[0]: 0.0, 9: -9999.0} if body["top_p"] < 0.01 else {ids[0]: -0.5, 8: -2.0, 9: -9999.0}
            by_id = [{token: -5.0} | dict(list(top_logprobs.items())[: body["logprobs"]]) for token in ids]
            by_name = [{f"token_id:{token}": value for token, value in logprobs.items()} for logprobs in by_id]
            choice["logprobs"] = {"top_logprobs": by_name}
        elif body.get("logprobs"):
            choice["logprobs"] = {"top_logprobs": [{str(generator.random()): -0.1}]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}


@contextmanager
def run_server(server):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            server.authorizations.add(self.headers["Authorization"])
            content = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, reply, headers = server.respond(
                self.path.partition("?")[0], {"seed": 0} | json.loads(content or "{}")
            )
            if status is None:
                self.close_connection = True
                return
            data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 512

        def handle_error(self, *args):
            """Ignore errors, which occur whenever a client closes its connections early."""

    with Listener(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}/v1"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()
