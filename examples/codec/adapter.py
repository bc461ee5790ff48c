"""An adapter for `servecheck run codec`. It needs only Python, and `codec.py` beside it.

To test your own codec, keep this loop and call your code in the four operations.
"""

import json
import sys

import codec

# What the codec has. "decode:step" would declare an operation for one message only.
SUPPORTED = ["decode", "encode", "validate_reply", "validate_q"]


def perform(request):
    if request["op"] == "describe":
        return SUPPORTED
    message = request["message"].removeprefix("sampled_")
    if request["op"] == "encode":
        return codec.ENCODERS[message](request["fields"]).hex()
    data = bytes.fromhex(request["hex"])
    if request["op"] == "decode":
        return codec.DECODERS[message](data, **request.get("limits", {}))
    if request["op"] == "validate_reply":
        codec.validate_reply(codec.decode_reply(data), request["step"], request["session"])
    else:
        tokens = request["draft_ids"]
        trailer = codec.decode_trailer(data, request["offset"], len(tokens), len(tokens[0]))
        codec.validate_q(trailer, tokens, request["drafted"], request["masks"], request["vocab_size"])
    return True


for line in sys.stdin:
    request = json.loads(line)
    try:
        answer = {"ok": perform(request)}
    except codec.Malformed as error:  # only the error that the codec documents is a refusal
        answer = {"refused": str(error)}
    except Exception as error:  # noqa: BLE001
        answer = {"crashed": repr(error)}
    print(json.dumps({"id": request["id"], **answer}), flush=True)
