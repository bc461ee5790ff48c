"""Checks the body of a completion or chat request. Unknown fields are ignored."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from servecheck.reference.server import tokenizer
from servecheck.reference.server.options import Options

MAX_CHOICES, MAX_CANDIDATES, MAX_STOPS, MAX_TEMPERATURE = 16, 20, 16, 100
_DEFAULT_COMPLETION_TOKENS = 16
_LARGEST_INTEGER = 2**64
_TYPE_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class Refusal(Exception):
    """A request that the server will not answer. The message tells the client why."""

    def __init__(self, message: str, field: str | None = None, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.field, self.status = field, status


@dataclass(frozen=True)
class Request:
    chat: bool
    model: str
    adapter: int
    """0 is the base model."""
    prompt: list[int]
    salt: str | None
    n: int
    max_tokens: int
    min_tokens: int
    ignore_eos: bool
    stop: list[str]
    temperature: float
    top_p: float
    top_k: int
    """0 and -1 keep every token."""
    seed: int | None
    top: int | None
    """How many candidates to list for each token; None for no logprobs at all."""
    echo: bool
    token_ids: bool
    stream: bool
    stream_usage: bool


def parse(raw: bytes, chat: bool, options: Options) -> Request:
    """Raises Refusal if the body is no valid request, or asks for more than the context holds."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("the body must be a JSON object")
    model = _field(body, "model", str, options.model)
    if model not in options.models:
        raise Refusal(f"no such model; the models are {', '.join(options.models)}", "model", HTTPStatus.NOT_FOUND)
    prompt = _prompt(body, chat)
    max_tokens = _max_tokens(body, chat, len(prompt), options.context)
    top = _integer(body, "top_logprobs" if chat else "logprobs", None, 0, MAX_CANDIDATES)
    if chat:
        top = (top or 0) if _field(body, "logprobs", bool, False) else None
    return Request(
        chat=chat,
        model=model,
        adapter=options.models.index(model),
        prompt=prompt,
        salt=_field(body, "cache_salt", str, None),
        n=_integer(body, "n", 1, 1, MAX_CHOICES),
        max_tokens=max_tokens,
        min_tokens=_integer(body, "min_tokens", 0, 0, max_tokens),
        ignore_eos=_field(body, "ignore_eos", bool, False),
        stop=_stops(body),
        temperature=_number(body, "temperature", MAX_TEMPERATURE),
        top_p=_number(body, "top_p", 1),
        top_k=_integer(body, "top_k", 0, -1),
        seed=_integer(body, "seed", None, -_LARGEST_INTEGER),
        top=top,
        echo=not chat and _field(body, "echo", bool, False),
        token_ids=_field(body, "return_token_ids", bool, False),
        stream=_field(body, "stream", bool, False),
        stream_usage=_field(_field(body, "stream_options", dict, {}), "include_usage", bool, False),
    )


def _field(body: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    if body.get(name) is None:
        return default
    if not isinstance(body[name], kind):
        raise Refusal(f"{name} must be {_TYPE_NAMES[kind]}", name)
    return body[name]


def _integer(body: dict[str, Any], name: str, default: int | None, least: int, most: int = _LARGEST_INTEGER) -> Any:
    if body.get(name) is None:
        return default
    if type(body[name]) is not int or not least <= body[name] <= most:
        raise Refusal(f"{name} must be an integer from {least} to {most}", name)
    return body[name]


def _number(body: dict[str, Any], name: str, most: float) -> float:
    if body.get(name) is None:
        return 1.0
    if type(body[name]) not in (int, float) or not 0 <= body[name] <= most:
        raise Refusal(f"{name} must be a number from 0 to {most}", name)
    return float(body[name])


def _stops(body: dict[str, Any]) -> list[str]:
    stops: list[str] = [body["stop"]] if isinstance(body.get("stop"), str) else _field(body, "stop", list, [])
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and stop for stop in stops):
        raise Refusal(f"stop must be a string or a list of at most {MAX_STOPS} strings, none of them empty", "stop")
    return stops


def _max_tokens(body: dict[str, Any], chat: bool, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    older = _integer(body, "max_tokens", room if chat else min(room, _DEFAULT_COMPLETION_TOKENS), 1)
    limit: int = _integer(body, "max_completion_tokens", older, 1)
    if not 1 <= limit <= room:
        asked = f"the prompt has {prompt_tokens} tokens and the reply may have {max(limit, 1)}"
        raise Refusal(f"the maximum context length is {context} tokens, but {asked}", "messages" if chat else "prompt")
    return limit


def _prompt(body: dict[str, Any], chat: bool) -> list[int]:
    prompt = body.get("prompt")
    try:
        if chat:
            return tokenizer.encode_chat(_messages(body))
        if isinstance(prompt, str) and prompt:
            return tokenizer.encode(prompt)
    except UnicodeEncodeError:
        raise Refusal("the text holds half of a surrogate pair", "messages" if chat else "prompt") from None
    ids = range(tokenizer.VOCAB_SIZE)
    if isinstance(prompt, list) and prompt and all(type(token) is int and token in ids for token in prompt):
        return prompt
    raise Refusal(f"prompt must be a string or a list of token ids from 0 to {ids[-1]}, and not empty", "prompt")


def _messages(body: dict[str, Any]) -> list[tuple[str, str]]:
    messages = []
    for index, message in enumerate(_field(body, "messages", list, [])):
        match message:
            case {"role": str(role), "content": str(content)}:
                messages.append((role, content))
            case {"role": str(role), "content": list(parts)} if all(map(_is_text_part, parts)):
                messages.append((role, "".join(part["text"] for part in parts)))
            case _:
                raise Refusal(f"messages[{index}] must have a role, and text as its content", "messages")
    if not messages:
        raise Refusal("messages must be a list with at least one message", "messages")
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
