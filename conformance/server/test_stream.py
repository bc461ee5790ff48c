"""A server streams what it would answer whole, as one response."""

from servecheck.conformance.cases import rule
from servecheck.conformance.server.session import ServerSession


@rule("server.stream.answered")
def test_answered(server: ServerSession) -> None:
    for chat in False, True:
        request = server.endpoint(chat).request(server.words(8), max_tokens=8, logprobs=1)
        server.ask_all([request, request.but(stream=True)])
