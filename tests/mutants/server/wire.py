"""Edits that change what the reference server puts on the wire, for faulty and legal variants alike."""

from tests.mutants.server.variant import app, before, requests, responses, sequence


def on_event(statement):
    """Sees `request`, and may change each `event` of a stream before it is sent."""
    return before(app, 'await stream.write(f"data: ', statement)


def on_choice(statement):
    """Sees `request`, and may change the `index`, `text`, `tokens` and `finish_reason` of a choice or chunk."""
    return before(responses, 'choice: Json = {"index"', statement)


def on_counts(statement):
    """May change `prompt_tokens` and `completion_tokens` before the usage is made of them."""
    return before(responses, 'return {\n            "prompt_tokens"', statement)


def on_prompt(statement):
    """Sees `options`, and may change the tokens in `prompt` before their number is checked."""
    return before(requests, "max_tokens = _max_tokens(", statement)


def when_finished(statement):
    """Runs in a sequence each time that it reports, before its text is taken."""
    return before(sequence, "text = self.reply.take(", statement)


DONE = 'await stream.write(b"data: [DONE]\\n\\n")'
CLAMPED = before(requests, "if not 1 <= limit <= room:", "limit = min(limit, room)")
UNSTATED_CONTEXT = app(', "max_model_len": self._options.context}', "}")
NO_LOGPROBS = before(requests, "return Request(", "top = None")
NO_IDS = requests('_field(body, "return_token_ids", bool, False)', "False")
TEXT_ONLY = NO_LOGPROBS, NO_IDS


def reasoning(counted):
    """A chat reply's first three tokens become its reasoning. `counted` is added to completion_tokens."""
    return (
        before(sequence, "self._unreported: list", 'self.thought = ""'),
        sequence(
            "found_stop = self.reply.add(token,",
            (
                "thinks = request.chat and self.generated <= 3",
                'self.thought += f" {token}" if thinks else ""',
                "found_stop = not thinks and self.reply.add(token,",
            ),
        ),
        responses(
            'return choice | {"delta" if',
            (
                "own = self._sequences[index]",
                'message["reasoning_content"], own.thought = own.thought, ""',
                'return choice | {"delta" if',
            ),
        ),
        on_choice("tokens = [] if request.chat else tokens"),
        responses("if request.token_ids:", "if request.token_ids and not request.chat:"),
        on_counts("thought = sum(min(3, s.generated) for s in self._sequences) if self._request.chat else 0"),
        responses(
            '"completion_tokens": completion_tokens,',
            '"completion_tokens_details": {"reasoning_tokens": thought}, '
            f'"completion_tokens": (completion_tokens := completion_tokens + {counted}),',
        ),
    )
