"""DSPK: codecs, reply validation, a worker, a client, and the judges of live traffic."""

from typing import TYPE_CHECKING

from servecheck.moves import old_attributes
from servecheck.reference.dspk.codec import (
    decode_frame,
    decode_hello,
    decode_hello_reply,
    decode_reset,
    decode_stats,
    decode_step,
    decode_step_reply,
    encode_frame,
    encode_hello,
    encode_hello_reply,
    encode_reset,
    encode_stats,
    encode_step,
    encode_step_reply,
    frame_parts,
    make_step,
    step_parts,
)
from servecheck.reference.dspk.messages import (
    Entry,
    EntryResult,
    Header,
    Hello,
    HelloReply,
    Limits,
    ReplyHeader,
    SampleMeta,
    Step,
    StepHeader,
    StepReply,
    Terms,
)
from servecheck.reference.dspk.profile import Profile, load_profile
from servecheck.reference.dspk.validation import validate_step_reply
from servecheck.reference.wire import CodecError

__all__ = [
    "CodecError",
    "Entry",
    "EntryResult",
    "Header",
    "Hello",
    "HelloReply",
    "Limits",
    "Profile",
    "ReplyHeader",
    "SampleMeta",
    "Step",
    "StepHeader",
    "StepReply",
    "Terms",
    "decode_frame",
    "decode_hello",
    "decode_hello_reply",
    "decode_reset",
    "decode_stats",
    "decode_step",
    "decode_step_reply",
    "encode_frame",
    "encode_hello",
    "encode_hello_reply",
    "encode_reset",
    "encode_stats",
    "encode_step",
    "encode_step_reply",
    "frame_parts",
    "load_profile",
    "make_step",
    "step_parts",
    "validate_step_reply",
]

if not TYPE_CHECKING:  # or every misspelt name would have a type
    __getattr__ = old_attributes(__name__)
