"""Subclasses of the reference worker that record their traffic or misbehave."""

import json
import threading

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.server import Server
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import Capability, Op


class Recording(Worker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.exchanges = []

    def handle(self, frame):
        self.exchanges.append(Exchange(1, bytes(frame), super().handle(frame)))
        return self.exchanges[-1].reply

    def write(self, path):
        path.write_text("".join(json.dumps(exchange.to_json()) + "\n" for exchange in self.exchanges))


class WithoutMargins(Worker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._about = self._about._replace(capabilities=self._about.capabilities & ~Capability.HAS_MARGIN)


class OnStep(Worker):
    """Calls `event(number, step)` before each STEP. If that returns a status, the STEP is refused with it."""

    def __init__(self, profile, event, **options):
        super().__init__(profile, **options)
        self.event, self.steps = event, 0

    def handle(self, frame):
        header, body = codec.decode_frame(frame)
        if header.op == Op.STEP:
            self.steps += 1
            if status := self.event(self.steps, codec.decode_step(body)):
                return codec.encode_frame(header.op, header.seq, header.session, status=status)
        return super().handle(frame)


class Dying(OnStep):
    """Serves itself in a `with` block, which gives its URL, and stops listening after this many STEPs."""

    def __init__(self, profile, steps):
        super().__init__(profile, lambda number, _: self._die() if number > steps else None)
        self._server = Server(self, Address.parse("tcp://127.0.0.1:0"))

    def _die(self):
        self._server._closed = True
        self._server._listener.shutdown(2)
        raise ConnectionAbortedError

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return str(self._server.address)

    def __exit__(self, *_):
        self._server.close()
