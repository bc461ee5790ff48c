"""The reference server in a thread of the test, with a hook that sees and may change every request's body."""

import asyncio
import contextlib
import json
import queue
import threading
from unittest import mock

from servecheck.reference.server import app
from servecheck.reference.server.options import Options


@contextlib.contextmanager
def reference_server(edit=lambda body, chat: None, **options):
    """Gives the URL, and the list of the bodies that have arrived."""
    bodies, urls, parse = [], queue.Queue(), app.parse

    def edited(raw, chat, settings):
        bodies.append(json.loads(raw))
        edit(body := json.loads(raw), chat)
        return parse(json.dumps(body).encode(), chat, settings)

    with mock.patch.object(app, "parse", edited), asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(app.serve(Options(**options), "127.0.0.1", 0, urls.put))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
        thread.start()
        try:
            yield urls.get(timeout=60), bodies
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
