"""The HTTP endpoints."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from servecheck.reference.errors import UsageError
from servecheck.reference.server.engine import Engine
from servecheck.reference.server.options import Options
from servecheck.reference.server.requests import Refusal, Request, parse
from servecheck.reference.server.responses import Json, Response
from servecheck.reference.server.sequence import Update

MAX_BODY_BYTES = 1 << 20
_CHAT_PATH = "/v1/chat/completions"
_COUNTERS = {
    "prompt_tokens": "Prompt tokens received, once for each choice.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "draft_tokens": "Speculative draft tokens proposed.",
    "accepted_tokens": "Speculative draft tokens accepted.",
    "preemptions": "Sequences that lost their blocks and were computed again.",
}


class Endpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._options = engine, engine.options

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def models(self, _: web.Request) -> web.Response:
        base, common = self._options.model, {"object": "model", "max_model_len": self._options.context}
        models = [{"id": name, "parent": None if name == base else base, **common} for name in self._options.models]
        return web.json_response({"object": "list", "data": models})

    async def metrics(self, _: web.Request) -> web.Response:
        """In the text format of Prometheus."""
        lines = []
        for key, description in _COUNTERS.items():
            name = f"servecheck:{key}_total"
            lines += [f"# HELP {name} {description}", f"# TYPE {name} counter", f"{name} {self._engine.counters[key]}"]
        return web.Response(text="\n".join(lines) + "\n")

    async def complete(self, http: web.Request) -> web.StreamResponse:
        request = parse(await http.read(), http.path == _CHAT_PATH, self._options)
        queue: asyncio.Queue[Update] = asyncio.Queue()
        sequences = self._engine.submit(request, queue)
        response, updates = Response(request, sequences), _until_finished(queue, request.n)
        try:
            if request.stream:
                return await _stream(http, request, response, updates)
            return web.json_response(response.whole([update async for update in updates]))
        finally:  # aiohttp cancels this handler when the client disconnects
            for sequence in sequences:
                self._engine.remove(sequence)


async def _until_finished(queue: asyncio.Queue[Update], choices: int) -> AsyncIterator[Update]:
    while choices:
        update = await queue.get()
        choices -= update.finish_reason is not None
        yield update


async def _stream(
    http: web.Request, request: Request, response: Response, updates: AsyncIterator[Update]
) -> web.StreamResponse:
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(event: Json) -> None:
        await stream.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

    with contextlib.suppress(ConnectionError):
        await stream.prepare(http)
        async for update in updates:
            await send(response.event(update))
        if request.stream_usage:
            await send(response.usage_event())
        await stream.write(b"data: [DONE]\n\n")
    return stream


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPClientError as error:  # an unknown path, a wrong method, or a body that is too large
        refusal = Refusal(error.text or error.reason, status=error.status)
    details = {"message": str(refusal), "type": "invalid_request_error", "param": refusal.field, "code": refusal.status}
    return web.json_response({"error": details}, status=refusal.status)


async def serve(options: Options, host: str, port: int, announce: Callable[[str], object]) -> None:
    """Serves until it is cancelled. Calls `announce` with the URL once it listens; port 0 takes a free one."""
    engine = Engine(options)
    endpoints = Endpoints(engine)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/health", endpoints.health)
    app.router.add_get("/metrics", endpoints.metrics)
    app.router.add_get("/v1/models", endpoints.models)
    app.router.add_post("/v1/completions", endpoints.complete)
    app.router.add_post(_CHAT_PATH, endpoints.complete)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UsageError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        address, port = runner.addresses[0][:2]
        announce(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
        await engine.run()
    finally:
        await runner.cleanup()
