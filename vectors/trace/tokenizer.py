"""A small byte-level tokenizer that exposes the usual mistakes in tokenising.

It adds `<s>` by default, has ids above 65,535, states a short `model_max_length`, merges line ends and spaces, and has
added tokens that strip the spaces around them. One of those is named only in `tokenizer_config.json`.
"""

import json
import string
from functools import cache
from typing import Any

from servecheck.reference.trace.ingest.byte_level import byte_characters

CONFIG_ONLY_TOKEN = "<|tool|>"
_SPACE, _NEWLINE = "\u0120", "\u010a"
_FIRST_MERGED_ID = 65520
_MARKERS = {"<s>": {}, "<pad>": {}, "<|im_start|>": {}, "<|im_end|>": {}, "<|gap|>": {"lstrip": True, "rstrip": True}}


def _tokenizer_json(markers: dict[str, dict[str, bool]]) -> dict[str, Any]:
    merges = [(_SPACE, letter) for letter in string.ascii_lowercase]
    merges += [(_NEWLINE, _NEWLINE), (_SPACE, _SPACE), ("e", "r"), ("i", "n"), ("s", "t"), ("l", "l"), ("1", "2")]
    vocabulary = {token: id_ for id_, token in enumerate([*byte_characters(), *_MARKERS, CONFIG_ONLY_TOKEN])}
    vocabulary |= {"".join(pair): id_ for id_, pair in enumerate(merges, _FIRST_MERGED_ID)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": vocabulary[text], "content": text, **flags, **own} for text, own in markers.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": start,
            "pair": [*start, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocabulary["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [" ".join(pair) for pair in merges]},
    }


def files() -> dict[str, bytes]:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "pad_token": "<pad>",
        "additional_special_tokens": [CONFIG_ONLY_TOKEN],
        "model_max_length": 100,
    }
    documents = {"tokenizer.json": _tokenizer_json(_MARKERS), "tokenizer_config.json": config}
    return {name: json.dumps(document, indent=1).encode() + b"\n" for name, document in documents.items()}


@cache
def _backend() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(_tokenizer_json({**_MARKERS, CONFIG_ONLY_TOKEN: {}})))


def tokens_of(text: str) -> list[int]:
    """What AutoTokenizer gives, without the seconds that it takes to import."""
    return list(_backend().encode(text, add_special_tokens=False).ids)
