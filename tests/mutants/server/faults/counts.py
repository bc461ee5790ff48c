"""Servers that get limits, finish reasons or the usage wrong."""

from tests.mutants.server.variant import app, before, engine, on_body, requests, responses, sequence, variant
from tests.mutants.server.wire import (
    CLAMPED,
    TEXT_ONLY,
    UNSTATED_CONTEXT,
    on_choice,
    on_counts,
    on_prompt,
    reasoning,
)

MAX_TOKENS, MAX_COMPLETION_TOKENS = "server.limit.max-tokens", "server.limit.max-completion-tokens"
REASON, PROMPT_LIMIT, CONTEXT = "server.limit.reason", "server.limit.prompt", "server.limit.context"
PROMPT, COMPLETION, CACHED = "server.usage.prompt", "server.usage.completion", "server.usage.cached"
_AT_LIMIT = "elif self.generated >= request.max_tokens:"
_UNLESS_FINISHED = "if not sequence.finish_reason:\n                    sequence.append("
_WHOLE_DRAFT_KEPT = engine(
    _UNLESS_FINISHED, 'if sequence.finish_reason != "stop":\n                    sequence.append('
)
_TRUNCATED = on_prompt("prompt = prompt[-(options.context - 64) :] if len(prompt) >= options.context else prompt")
_CACHED = "self._sequences[0].cached"
_DRAFTS_AFTER_THE_END = (
    before(engine, "sequence.report()", "sequence.dropped = len(tokens) - len(sequence._unreported)"),
    on_counts("completion_tokens += sum(each.dropped for each in self._sequences if each.finish_reason == 'stop')"),
)

FAULTS = {
    "one-token-over-the-limit": variant(MAX_TOKENS, sequence(_AT_LIMIT, "elif self.generated > request.max_tokens:")),
    "draft-runs-past-the-limit": variant(MAX_TOKENS, _WHOLE_DRAFT_KEPT),
    "draft-runs-past-the-limit-uncounted": variant(
        MAX_TOKENS,
        _WHOLE_DRAFT_KEPT,
        on_counts("completion_tokens = min(completion_tokens, self._request.max_tokens * self._request.n)"),
        *TEXT_ONLY,
    ),
    "max-completion-tokens-ignored": variant(MAX_COMPLETION_TOKENS, on_body('body.pop("max_completion_tokens", None)')),
    "max-completion-tokens-off-by-one": variant(
        MAX_COMPLETION_TOKENS,
        on_body(
            '"max_completion_tokens" in body and body.update(max_completion_tokens=body["max_completion_tokens"] + 1)'
        ),
    ),
    "length-reported-as-stop": variant(REASON, on_choice('finish_reason = finish_reason and "stop"'), *TEXT_ONLY),
    "length-reported-as-stop-in-chat-streams": variant(
        REASON,
        on_choice('finish_reason = finish_reason and "stop" if request.chat and request.stream else finish_reason'),
    ),
    "end-token-reported-as-length": variant(
        REASON, sequence('self.finish_reason = "stop"', 'self.finish_reason = "length" if ended else "stop"')
    ),
    "silent-limit-of-128": variant(REASON, sequence(_AT_LIMIT, "elif self.generated >= min(128, request.max_tokens):")),
    "one-token-short-of-the-limit": variant(
        REASON, sequence(_AT_LIMIT, "elif self.generated >= request.max_tokens - 1:")
    ),
    "limit-shared-by-the-choices": variant(
        COMPLETION, sequence(_AT_LIMIT, "elif self.generated * request.n >= request.max_tokens:"), *TEXT_ONLY
    ),
    "min-tokens-ignored-in-streams": variant(
        "server.limit.min-tokens", on_body('body.get("stream") and body.pop("min_tokens", None)')
    ),
    "ignore-eos-only-in-first-choice": variant(
        "server.limit.min-tokens", sequence("not request.ignore_eos", "not (request.ignore_eos and self.choice == 0)")
    ),
    "long-prompt-truncated": variant(PROMPT_LIMIT, _TRUNCATED),
    "long-prompt-truncated-context-unstated": variant(PROMPT_LIMIT, _TRUNCATED, UNSTATED_CONTEXT),
    "long-chat-truncated-in-streams": variant(
        PROMPT_LIMIT, on_prompt('prompt = prompt[-(options.context - 2) :] if chat and body.get("stream") else prompt')
    ),
    "prompt-cut-at-1024": variant(
        PROMPT_LIMIT, on_prompt("prompt = prompt[-1024:] if len(prompt) < options.context else prompt")
    ),
    "context-smaller-than-listed": variant(
        PROMPT_LIMIT, requests("room = context - prompt_tokens", "room = context * 3 // 4 - prompt_tokens")
    ),
    "reply-outgrows-the-context": variant(
        CONTEXT,
        app('"max_model_len": self._options.context}', '"max_model_len": self._options.context - 64}'),
        requests("if not 1 <= limit <= room:", "if room <= 64 or limit > room:"),
    ),
    "full-context-reported-as-stop": variant(
        CONTEXT,
        CLAMPED,
        on_choice(
            'finish_reason = finish_reason and "stop" if len(self._sequences[index].tokens) >= 2048 else finish_reason'
        ),
    ),
    "no-usage-in-streams": variant("server.usage.present", app("if request.stream_usage:", "if False:")),
    "total-leaves-out-the-hit": variant(
        "server.usage.total",
        responses("prompt_tokens + completion_tokens", f"prompt_tokens + completion_tokens - {_CACHED}"),
    ),
    "prompt-counted-for-each-choice": variant(PROMPT, on_counts("prompt_tokens *= self._request.n")),
    "prompt-count-leaves-out-the-hit": variant(PROMPT, on_counts(f"prompt_tokens -= {_CACHED}")),
    "chat-template-not-counted": variant(
        PROMPT,
        on_counts("prompt_tokens -= 2 if self._request.chat else 0"),
        responses('choice["token_ids"] = ', 'choice["prompt_token_ids"] = request.prompt; choice["token_ids"] = '),
    ),
    "prompt-count-rounded-to-blocks": variant(PROMPT, on_counts("prompt_tokens += -prompt_tokens % 16")),
    "only-first-choice-counted": variant(COMPLETION, on_counts("completion_tokens = self._sequences[0].generated")),
    "first-choice-counted-n-times": variant(
        COMPLETION, on_counts("completion_tokens = self._sequences[0].generated * self._request.n")
    ),
    "drafts-after-a-stop-counted": variant(COMPLETION, *_DRAFTS_AFTER_THE_END),
    "drafts-after-a-stop-counted-text-only": variant(COMPLETION, *_DRAFTS_AFTER_THE_END, *TEXT_ONLY),
    "hit-rounded-up": variant(CACHED, responses(_CACHED, f"min(prompt_tokens, {_CACHED} and {_CACHED} + 16)")),
    "whole-prompt-reported-as-cached": variant(CACHED, responses(_CACHED, "prompt_tokens - 1")),
    "hits-summed-over-choices": variant(CACHED, responses(_CACHED, "sum(each.cached for each in self._sequences)")),
    "reasoning-not-counted": variant("server.usage.reasoning", *reasoning("-thought")),
}
SHOULD_VIOLATIONS = {
    "end-token-at-the-limit-is-length": variant(
        "server.limit.end-token", sequence("or ended:", "or (ended and self.generated < request.max_tokens):")
    ),
}
