"""What all experiments of a run share: the forms of prompts, the server's speed, and its noise."""

from functools import cached_property
from weakref import WeakKeyDictionary

from servecheck.conformance.cases import not_applicable
from servecheck.conformance.server.routes.forms import Form
from servecheck.conformance.server.routes.noise import Noise
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.target import ServerTarget
from servecheck.reference.openai.discovery import Discovery

LONGEST = 2048
"""The most tokens of prompt and reply in any experiment."""
_FAST_SECONDS_PER_TOKEN = 0.005
"""A server that generates at least this fast gets every experiment. A slower one gets a share, in proportion."""
_LEAST_SHARE, _SLOW_BELOW_SHARE = 0.1, 0.2
_OTHER_ENDPOINT_SHARE = 0.2
"""Both endpoints lead to one engine, so the second gets only this share of the first one's experiments."""
_TIMED_REQUESTS, _TIMED_TOKENS = 5, 8


class Setup:
    def __init__(self, discovery: Discovery, effort: int) -> None:
        self._effort = effort
        endpoints = (each for each in (discovery.completions, discovery.chat) if each.exists)
        self.forms = {endpoint.chat: Form(endpoint, as_ids=not endpoint.chat) for endpoint in endpoints}
        self.main = max(self.forms.values(), key=lambda form: form.has_logprobs)
        """Completions, unless only chat has logprobs."""
        self._noises: dict[bool, Noise] = {}

    @cached_property
    def text(self) -> Form:
        """The main endpoint, with prompts of text."""
        return Form(self.main.endpoint, as_ids=False) if self.main.as_ids else self.main

    def room(self, form: Form) -> int:
        """How many tokens the words of a prompt and its reply may have together."""
        margin = 8  # engines keep a few places free, and a chat template adds some tokens for each further message
        return form.endpoint.room(LONGEST) - (margin if form.is_raw else 4 * margin + form.added_tokens)

    @cached_property
    def _speed_share(self) -> float:
        """The quickest of several answers counts, since other load only ever slows a server down."""
        endpoint, fields = self.main.endpoint, self.main.usual_fields
        answers = [endpoint.probe(max_tokens=_TIMED_TOKENS, **fields) for _ in range(_TIMED_REQUESTS)]
        seconds = min(a.seconds / max(1, a.usage.completion_tokens if a.usage else _TIMED_TOKENS) for a in answers)
        return max(_LEAST_SHARE, min(1, _FAST_SECONDS_PER_TOKEN / seconds))

    def share(self, form: Form) -> float:
        """The share of the experiments that is run with this form. Above 1, some are run more than once."""
        on_endpoint = 1 if form.endpoint is self.main.endpoint else _OTHER_ENDPOINT_SHARE
        return self._speed_share * on_endpoint * self._effort

    @property
    def is_slow(self) -> bool:
        """Whether a token takes so long, over 25 ms at effort 1, that the cases on text and counts send less too."""
        return self.share(self.main) < _SLOW_BELOW_SHARE

    def require_time_for(self, form: Form) -> None:
        """A slow server gets the experiments on one endpoint only, since both lead to the same engine."""
        if self.is_slow and form.endpoint is not self.main.endpoint:
            not_applicable(f"the server is slow, so this is tested on {self.main.endpoint.name} only; see --effort")

    def noise(self, server: ServerSession, form: Form) -> Noise:
        if form.has_logprobs not in self._noises:
            alike = [each for each in self.forms.values() if each.has_logprobs == form.has_logprobs]
            self._noises[form.has_logprobs] = Noise(server, alike, self.room(alike[0]))
        return self._noises[form.has_logprobs]


_setups: WeakKeyDictionary[ServerTarget, Setup] = WeakKeyDictionary()


def setup_of(server: ServerSession) -> Setup:
    if server.target not in _setups:
        server.endpoint()  # ends the run with a clear message if neither endpoint answers
        _setups[server.target] = Setup(server.discovery, server.effort)
    return _setups[server.target]
