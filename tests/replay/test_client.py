"""The HTTP client: which key it sends, and where its requests go."""

from tests.mutants.replay.stand_in import StandIn


class Recording(StandIn):
    """Answers as usual, and keeps the path and the headers of every request."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.seen = []

    def route(self, path, headers, body):
        self.seen.append((path, headers))
        return super().route("/v1/" + path.rpartition("/")[2], headers, body)


def test_the_key_for_openai_is_never_sent(replay, without_text, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-billing-key")
    done = replay(without_text, server := Recording(key="sk-billing-key"))
    assert [headers.get("authorization") for _, headers in server.seen] == [None]
    assert done.code == 2
    assert "put its key in SERVECHECK_API_KEY (OPENAI_API_KEY is never sent)" in done.err


def test_the_key_for_servecheck_is_sent(replay, without_text, monkeypatch):
    monkeypatch.setenv("SERVECHECK_API_KEY", "the-right-key")
    assert replay(without_text, StandIn(key="the-right-key"), "--limit", 1).code == 0
    assert "refuses the key in SERVECHECK_API_KEY" in replay(without_text, StandIn(key="another"), "--limit", 1).err
