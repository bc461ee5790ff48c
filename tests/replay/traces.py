"""Small traces of chats that share a system prompt and go on from the server's replies."""

import itertools
import json
import random

from servecheck.reference.trace import PrepareOptions, import_trace, prepare
from tests.mutants.replay.stand_in import REPLY

SECRET = "the launch code is swordfish"
REQUESTS = 24
_WORDS = "red green stone river under over seven bright window letter".split()  # noqa: SIM905


def chats(server, count=REQUESTS, gap=0.001):
    """The rows of a trace, by the server's tokenizer. Every seventh request repeats its chat's last."""
    rng, ids, last = random.Random(0), {}, {}
    for number in range(count):
        chat, length = rng.randrange(5), rng.randint(4, 9)
        parent, prompt, reply = last.get(chat, (-1, f"Keep it quiet that {SECRET}. " * 2 * (chat > 0), ""))
        if number % 7 != 6 or parent < 0:
            prompt += f"{reply * (chat != 1)} {' '.join(rng.choices(_WORDS, k=rng.randint(8, 20)))}:"
        reply = "".join(map(server.decode, itertools.islice(itertools.cycle(server.encode(REPLY)), length)))
        last[chat], tokens = (number, prompt, reply), server.encode(prompt)
        yield {
            "chat_id": number,
            "parent_chat_id": parent,
            "timestamp": number * gap,
            "input_length": len(tokens),
            "output_length": length,
            "hash_ids": [ids.setdefault(tuple(tokens[: at + 16]), len(ids)) for at in range(0, len(tokens), 16)],
            "sampling_u": 0.5,
            "prompt": prompt,
        }


def _written(folder, rows):
    (path := folder / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepared(folder, rows, tokenizer):
    options = PrepareOptions(sampling_u_max=[1], source_block_size=16)
    assert prepare(_written(folder, rows), tokenizer, folder / "bundle", options)["status"] == "pass"
    return folder / "bundle"


def imported(folder, rows):
    assert import_trace(_written(folder, rows), "bailian", folder / "bundle")["status"] == "pass"
    return folder / "bundle"


def plain_rows(*requests, gap=0.0):
    """Each request is its blocks' ids, its input length and its output length."""
    for number, (blocks, length, output) in enumerate(requests):
        row = {"chat_id": number, "parent_chat_id": -1, "timestamp": number * gap}
        yield row | {"input_length": length, "output_length": output, "hash_ids": blocks}
