"""The server under test: how it is reached or started, and what the whole run knows about it."""

import contextlib
import secrets
import shlex
import sys
from collections.abc import Callable, Iterator

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.process.server import ServerCommand
from servecheck.conformance.process.service import Startup
from servecheck.conformance.settings import STARTUP_SECONDS, Settings
from servecheck.conformance.suites import BY_NAME
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.blocking import BlockingClient
from servecheck.reference.openai.caching import CacheDiscovery
from servecheck.reference.openai.client import Unreachable
from servecheck.reference.openai.discovery import Discovery, Endpoint
from servecheck.reference.openai.request import Request
from servecheck.reference.text import counted

_SHOWN_FEATURES = {
    "id_prompts": "prompts of token ids",
    "token_ids": "return_token_ids",
    "prompt_scores": "prompt logprobs",
    "choices": "n",
    "top_k": "top_k",
    "ignore_eos": "ignore_eos",
    "min_tokens": "min_tokens",
}


class ServerTarget:
    def __init__(
        self, url: str, settings: Settings, say: Callable[[str], None], command: ServerCommand | None = None
    ) -> None:
        self.settings, self.say, self.command = settings, say, command
        self.client = BlockingClient(url, settings.model or "", settings.timeout)
        self.on_no_answer: Callable[[Answer], object] = lambda answer: None
        """The running case sets this, so that a probe that hangs becomes one of its findings."""
        self.discovery = Discovery(self.client, lambda answer: self.on_no_answer(answer))
        self.cache = CacheDiscovery(self.discovery)
        self.nonce = secrets.token_hex(8)
        """Makes the prompts of this run differ from those of every other, whatever the seed."""
        self.first_answers: dict[str, Answer] = {}
        """For each prompt, the first answer that counted its tokens."""
        self.wide_requests: dict[str, list[Request]] = {}
        """By endpoint, requests whose replies have characters of several bytes."""
        self.cancelled: Answer | None = None
        """The latest request that the suite cancelled, until the server has answered a later one."""
        self.delays = self.hangs = 0
        self.gone = ""
        """Why nothing more can be asked of the server."""

    def choose_model(self, startup: Startup) -> None:
        """Waits for the server as long as `startup` allows, and takes its first model unless the user named one."""
        for _ in startup.turns(lambda: f"an answer at {self.client.address}"):
            with contextlib.suppress(Unreachable):
                _ = self.discovery.models
                break
        self.client.model = self.client.model or next(iter(self.discovery.models), "")

    def figures(self) -> dict[str, dict[str, float | str]]:
        """What the report says about the server: the features that were probed so far, and what the run has used."""
        used, found = self.client.used, vars(self.discovery)
        facts = [f"model {self.client.model or 'unnamed'}"]
        if "context" in found:
            facts.append(f"a context of {found['context']} tokens" if found["context"] else "no stated context")
        figures: dict[str, dict[str, float | str]] = {"server": {"summary": f"Tested {', '.join(facts)}."}}
        for endpoint in self.discovery.completions, self.discovery.chat:
            if features := _probed_features(endpoint):
                listing = "; ".join(f"{name}: {state}" for name, state in features.items())
                figures[f"server_{endpoint.name}"] = {**features, "summary": f"On {endpoint.name}, {listing}."}
        summary = f"The run sent {counted(used.requests, 'request')}, with {used.prompt_tokens} prompt tokens"
        summary += f" and {used.completion_tokens} generated tokens."
        if used.retries:
            summary += f" The server was busy for {used.retries} of them, which were sent again."
        return figures | {"server_use": {**vars(used), "summary": summary}}


def _probed_features(endpoint: Endpoint) -> dict[str, str]:
    """Only the features that some case has asked about, since reading any other would send a request."""
    known = vars(endpoint)
    if "first_answer" in known and not endpoint.exists:
        return {"the endpoint": f"absent ({endpoint.first_answer.error})"}
    features = {label: str(known[name]) for name, label in _SHOWN_FEATURES.items() if name in known}
    if "logprobs" in known:
        missing = "none, so only text and counts could be compared"
        features["logprobs"] = missing if known["logprobs"] is None else f"top {known['logprobs']}"
    return features


@contextlib.contextmanager
def open_target(settings: Settings, say: Callable[[str], None]) -> Iterator[ServerTarget]:
    """The server at `--server`, or else the one that `--server-cmd` starts, or else the reference server."""
    if settings.server and settings.server_cmd:
        raise CannotRun("give --server or --server-cmd, not both")
    with contextlib.ExitStack() as stack:
        if settings.server:
            target = ServerTarget(settings.server, settings, say)
        else:
            reference = shlex.join([sys.executable, "-P", "-m", *BY_NAME["server"].reference])
            command = ServerCommand(settings.server_cmd or reference, settings.startup_timeout or STARTUP_SECONDS, say)
            target = ServerTarget(stack.enter_context(command.running(bytearray())), settings, say, command)
        target.choose_model(Startup(settings.startup_timeout or 0, say))
        yield target
