"""An OpenAI-style server without a model: `python -m tests.mutants.replay.stand_in --port PORT`.

It builds each answer whole, lets a quirk edit it, and then writes it out.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

REPLY = " it is the one and the other"
DONE = b"data: [DONE]\n\n"


def event(chunk):
    return b"data: %b\n\n" % json.dumps(chunk, ensure_ascii=False).encode()


@dataclass
class Answer:
    serial: int
    overlaps: bool
    request: dict
    usage: dict
    parts: list
    """A dict is a chunk, bytes go out as they are, and a number is a pause in seconds."""
    status: int = 200
    content_type: str = "text/event-stream"
    chunked: bool = True
    ending: str = "tidy"
    """How the connection ends: `tidy`, `cut`, `reset` or `hang`."""

    @property
    def chunks(self):
        return [part for part in self.parts if isinstance(part, dict)]

    @property
    def cached(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    def claim(self, cached):
        self.usage["prompt_tokens_details"]["cached_tokens"] = cached

    def refuse(self, status, message):
        self.status, self.content_type = status, "application/json"
        self.parts = [json.dumps({"error": {"message": message}}).encode()]

    def unstream(self):
        text = {"message": {"content": "all"}} if "messages" in self.request else {"text": "all"}
        whole = {"choices": [{"index": 0, **text, "finish_reason": "length"}], "usage": self.usage}
        self.content_type, self.parts = "application/json", [json.dumps(whole).encode()]

    def wire(self):
        return b"".join(event(part) if isinstance(part, dict) else part for part in self.parts if not _is_pause(part))


def _has(request, name):
    return isinstance(request.get("prompt"), list) if name == "ids" else name in request


def _is_pause(part):
    return isinstance(part, int | float)


@dataclass
class StandIn:
    quirk: Callable[[Answer], object] = lambda answer: None
    tokenizer: object = None
    """Without one, each byte is a token."""
    models: tuple[str, ...] = ("stand-in",)
    key: str = ""
    block: int = 16
    bos: bool = False
    caches_replies: bool = False
    chained: bool = True
    """Whether a block's key depends on all the tokens before it, as it must."""
    caches: bool = True
    honours_salt: bool = False
    reports_hits_in: str = "usage"
    """Or `metrics`, or `nowhere`."""
    refuses: tuple[str, ...] = ()
    """Fields of a request, `ids` for a prompt of token ids, or `completions` for that endpoint."""
    context: int | None = None
    hits: int = 0
    first_token_seconds: float = 0.0
    seconds_a_prompt_token: float = 0.0
    seconds_a_token: float = 0.0
    keeps_requests: bool = True
    requests: list = field(default_factory=list)
    cache: set = field(default_factory=set)
    served: int = 0
    busy: int = 0
    most_busy: int = 0

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids if self.tokenizer else list(text.encode())

    def decode(self, token):
        return self.tokenizer.decode([token]) if self.tokenizer else chr(token)

    def keys(self, tokens, salt=None):
        key = hash(salt) if self.honours_salt else 0
        for end in range(self.block, len(tokens) + 1, self.block):
            yield (key := hash((key * self.chained, *tokens[end - self.block : end])))

    def answer(self, request):
        chat = "messages" in request
        prompt = request["prompt"] if not chat else "".join(f"<{m['role']}>{m['content']}" for m in request["messages"])
        prompt = [1] * self.bos + (self.encode(prompt + "<assistant>" * chat) if isinstance(prompt, str) else prompt)
        reply = list(
            itertools.islice(
                itertools.cycle(self.encode(REPLY)), request.get("max_tokens") or request["max_completion_tokens"]
            )
        )
        salt = request.get("cache_salt")
        cached = self.block * len(list(itertools.takewhile(self.cache.__contains__, self.keys(prompt[:-1], salt))))
        if self.caches:
            self.cache.update(self.keys(prompt + reply * self.caches_replies, salt))
        self.hits += cached
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "model": request.get("model", "")}
        head["object"] = "chat.completion.chunk" if chat else "text_completion"

        def chunk(text, finish=None):
            content = {"delta": {"content": text}} if chat else {"text": text}
            return {**head, "choices": [{"index": 0, **content, "finish_reason": finish}]}

        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(reply)}
        usage |= {"total_tokens": len(prompt) + len(reply), "prompt_tokens_details": {"cached_tokens": cached}}
        if self.reports_hits_in != "usage":
            del usage["prompt_tokens_details"]
        parts = [self.first_token_seconds + self.seconds_a_prompt_token * (len(prompt) - cached)]
        for token in reply:
            parts += [chunk(self.decode(token)), self.seconds_a_token]
        parts += [chunk("", "length"), {**head, "choices": [], "usage": usage}, DONE]
        if request.get("stream") and not request.get("stream_options", {}).get("include_usage"):
            del parts[-2]
        self.served += 1
        return Answer(self.served, self.busy > 1, request, usage, parts)

    def route(self, path, headers, body):
        plain = Answer(0, False, {}, {}, [], content_type="application/json")
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            plain.refuse(401, f"bad key: {headers.get('authorization')}")
        elif path == "/v1/models" and self.models:
            plain.parts = [
                json.dumps({"data": [{"id": name, "max_model_len": self.context} for name in self.models]}).encode()
            ]
        elif path == "/metrics" and self.reports_hits_in == "metrics":
            plain.parts = [f"vllm:prefix_cache_hits_total {self.hits}.0\n".encode()]
        elif path not in ("/v1/completions", "/v1/chat/completions") or path.removeprefix("/v1/") in self.refuses:
            plain.refuse(404, "no such path")
        elif self.models and (name := json.loads(body).get("model")) not in self.models:
            plain.refuse(404, f"The model `{name}` does not exist.")
        elif refused := self.refuses and [name for name in self.refuses if _has(json.loads(body), name)]:
            plain.refuse(422, f"Unexpected fields in the request: {refused}")
        else:
            answer = self.answer(request := json.loads(body))
            self.requests += [request] * self.keeps_requests
            self.quirk(answer)
            if not request.get("stream") and answer.status == 200:
                answer.unstream()
            return answer
        return plain

    async def converse(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            self.busy += 1
            self.most_busy = max(self.busy, self.most_busy)
            try:
                await _write(self.route(first.split()[1], headers, body), reader, writer)
            finally:
                self.busy -= 1

    async def listen(self, port=0):
        listener = await asyncio.start_server(self.converse, "127.0.0.1", port, backlog=2048)
        return listener, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    @contextlib.contextmanager
    def running(self):
        """In a thread. Gives the URL."""
        with asyncio.Runner() as runner:
            listener, url = runner.run(self.listen())
            loop = runner.get_loop()
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            try:
                yield url
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                listener.close()


async def _write(answer, reader, writer):
    if answer.status:
        head = f"HTTP/1.1 {answer.status} -\r\nContent-Type: {answer.content_type}\r\nConnection: close\r\n"
        writer.write((head + "Transfer-Encoding: chunked\r\n" * answer.chunked + "\r\n").encode())
    for part in answer.parts:
        if _is_pause(part):
            await asyncio.sleep(part)
        elif not writer.is_closing():
            data = event(part) if isinstance(part, dict) else part
            writer.write(b"%x\r\n%b\r\n" % (len(data), data) if answer.chunked else data)
    if answer.ending == "hang":
        await reader.read()
    elif answer.ending == "reset":
        writer.transport.abort()
    elif answer.ending == "tidy" and answer.chunked and not writer.is_closing():
        writer.write(b"0\r\n\r\n")


async def _serve(server, port):
    listener, url = await server.listen(port)
    print(f"process {os.getpid()} listens at {url}", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--block", type=int, default=16)
    parser.add_argument("--caches-replies", action="store_true")
    parser.add_argument("--first-token-seconds", type=float, default=0.005)
    parser.add_argument("--seconds-a-prompt-token", type=float, default=0.0)
    parser.add_argument("--seconds-a-token", type=float, default=0.001)
    options = vars(parser.parse_args())
    port = options.pop("port")
    asyncio.run(_serve(StandIn(keeps_requests=False, **options), port))
