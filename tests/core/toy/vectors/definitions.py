from servecheck.vectors.store import Vector

SUMS = [
    Vector("small", ("gate.toy.sound",), "No addition.", {"terms": [1, 2]}, {"sum": 3}),
    Vector("empty", ("gate.toy.client",), "A crash on no terms.", {"terms": []}, {"sum": 0}),
]


def groups():
    return {"sums": SUMS}


def assets():
    return {"terms.bin": b"\x01\x02"}
