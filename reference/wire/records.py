"""A named tuple for each fixed layout of DSPK and PP3Q, with the layout's fields in its order.

`records.pyi` spells them out for type checkers. `tox -e regenerate` writes it.
"""

from collections import namedtuple
from typing import Any

from servecheck.spec.dspk import layouts as dspk
from servecheck.spec.layout import Layout, fields
from servecheck.spec.pp3q import layouts as pp3q


def _record(name: str, layout: Layout, **defaults: object) -> Any:
    values = {field.name: field.blank for field in fields(layout)} | defaults
    record = namedtuple(name, values, defaults=values.values(), module=__name__)  # type: ignore[misc]
    notes = "".join(f"\n{field.name}: {field.doc}" for field in fields(layout) if field.doc)
    record.__doc__ = (
        f"The fields of a {name}, in the order of the wire. One that is not given has its default.\n{notes}"
    )
    return record


Header = _record("Header", dspk.HEADER)
Hello = _record(
    "Hello",
    dspk.HELLO_REQUEST,
    proto_min=dspk.WIRE_VERSION,
    proto_max=dspk.WIRE_VERSION,
    payload_kind=dspk.PayloadKind.TAPS_BF16,
    sample_mode=dspk.SampleMode.GREEDY,
    tp_size=1,
)
HelloReply = _record("HelloReply", dspk.HELLO_REPLY, proto=dspk.WIRE_VERSION)
StepHeader = _record("StepHeader", dspk.STEP_HEADER)
Entry = _record("Entry", dspk.STEP_ENTRY)
ReplyHeader = _record("ReplyHeader", dspk.REPLY_HEADER)
EntryResult = _record("EntryResult", dspk.ENTRY_RESULT)
Reset = _record("Reset", dspk.RESET_REQUEST)
TcpPrefix = _record("TcpPrefix", dspk.TCP_PREFIX)
OflHeader = _record("OflHeader", dspk.OFL_HEADER)
OflHello = _record(
    "OflHello",
    dspk.OFL_HELLO,
    backend=dspk.OFL_BACKEND,
    max_req=dspk.MAX_FRAME,
    max_resp=dspk.OFL_MAX_RESPONSE,
    max_inflight=1,
    service=dspk.OFL_SERVICE,
)
SampleMeta = _record("SampleMeta", pp3q.SAMPLE_META)
TrailerHeader = _record("TrailerHeader", pp3q.TRAILER_HEADER)
KeyInput = _record("KeyInput", pp3q.DRAW_KEY)
