"""The HTTP client: which key it sends, and where its requests go."""

import pytest

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.address import CHAT, ServerAddress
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


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("", "/v1"),
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/v1/openai", "/v1/openai"),
        ("/team/v1", "/team/v1"),
        ("/v1beta/openai/chat/completions", "/v1beta/openai"),
    ],
)
def test_a_url_with_a_path_is_the_base_of_the_api(path, api, replay_at, without_text):
    with (server := Recording()).running() as url:
        assert replay_at(without_text, url + path, "--limit", 1).code == 0
        address = ServerAddress.parse(url + path)
    assert {f"{api}/models", f"{api}/completions"} <= {path for path, _ in server.seen}
    assert ServerAddress.parse(str(address)) == address
    assert address.url(CHAT) == f"{url}{api}/chat/completions"


@pytest.fixture
def proxy(monkeypatch):
    """A stand-in that HTTP_PROXY and HTTPS_PROXY name. It answers by itself, so no request travels further."""
    for name in ("no_proxy", "all_proxy", "http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with (server := Recording()).running() as url:
        monkeypatch.setenv("HTTP_PROXY", url)
        monkeypatch.setenv("HTTPS_PROXY", url)
        yield server


def test_requests_go_through_the_proxy(proxy, replay_at, without_text):
    assert replay_at(without_text, "http://server.invalid:8000", "--limit", 1).code == 0
    assert "http://server.invalid:8000/v1/completions" in [path for path, _ in proxy.seen]


def test_a_proxy_that_only_opens_a_tunnel_does_not_get_the_key(proxy, replay_at, without_text, monkeypatch):
    monkeypatch.setenv("SERVECHECK_API_KEY", "the-right-key")
    done = replay_at(without_text, "https://server.invalid")
    assert (done.code, len(proxy.seen)) == (2, 1)
    assert "HTTP 404 from the proxy" in done.err
    assert "the-right-key" not in str(proxy.seen)


def test_loopback_and_no_proxy_go_without_the_proxy(proxy, replay, without_text, monkeypatch):
    assert (replay(without_text, StandIn(), "--limit", 1).code, proxy.seen) == (0, [])
    monkeypatch.setenv("NO_PROXY", "near.invalid")
    for host in ("localhost", "[::1]", "127.0.0.2", "0.0.0.0", "gpu.near.invalid"):
        assert ServerAddress.parse(f"{host}:8000").proxy is None
    assert ServerAddress.parse("127.far.invalid:8000").proxy
    monkeypatch.setenv("HTTP_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(UsageError, match="HTTP_PROXY must have the form"):
        _ = ServerAddress.parse("far.invalid").proxy


@pytest.mark.parametrize("lists_models", [True, False])
@pytest.mark.parametrize(("status", "words"), [(308, "a redirect"), (502, "the server behind it is not")])
def test_a_server_that_is_not_there_breaks_no_rule(status, words, lists_models, replay, without_text):
    class Gateway(StandIn):
        def route(self, path, headers, body):
            answer = super().route(path, headers, body)
            if body or not lists_models:
                answer.refuse(status, "not here")
            return answer

    done = replay(without_text, Gateway())
    assert done.code == 2
    assert words in done.err
