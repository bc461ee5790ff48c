"""Captures as servers and engines really write them."""

import base64
import csv
import gzip
import io
import json
from pathlib import Path
from random import Random

import numpy as np
import pytest

from servecheck.reference.cache import Options, read_trace, replay
from servecheck.reference.cache.importing import Source, import_capture
from servecheck.reference.cache.importing.recording import as_logits
from servecheck.reference.cache.q4rt.arrays import ids_of
from servecheck.reference.errors import InputError
from tests.support import servecheck

IDS = np.array([[Random(f"{token}.{layer}").sample(range(16), 4) for layer in range(3)] for token in range(20)])
TABLE = """\
# n_layer=3 n_expert=9
# layer=0 expert_bytes=0 dense_bytes=5
# layer=1 expert_bytes=100 dense_bytes=5
# layer=2 expert_bytes=300 dense_bytes=5
turn,phase,step,layer,slot,expert,weight,expert_bytes
0,0,0,1,0,3,0.5,100
0,0,0,1,1,2,0.5,100
0,0,1,1,0,2,0.5,0
0,0,1,1,1,4,0.5,100
0,0,1,2,0,7,0.5,300
0,0,1,2,1,0,0.5,300
0,1,2,1,0,4,0.5,0
0,1,2,1,1,1,0.5,100
0,1,2,2,0,0,0.5,0
0,1,2,2,1,5,0.5,300
"""
HEAD, ROWS = TABLE.splitlines(keepends=True)[:5], TABLE.splitlines(keepends=True)[5:]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="capture", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Source(name, **options).read()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("top_k", [1, 4])
@pytest.mark.parametrize(
    "form",
    [
        npy,
        lambda ids: "".join(json.dumps({"layers": token}) + "\n" for token in ids.tolist()),
        lambda ids: json.dumps({"routed_experts": encoded(npy(ids))}),
        lambda ids: "token,layer,expert\n" + "".join(f"{t},{n},{e}\n" for (t, n, _), e in np.ndenumerate(ids)),
    ],
)
def test_dense_layers_are_dropped_with_a_note(form, top_k):
    routed = IDS[..., :top_k]
    picks = read(form(np.insert(routed, [0, 2, 3], 0, axis=1)))
    assert (picks.ids.tolist(), picks.layers) == (routed.tolist(), [1, 2, 4])
    assert picks.notes == ["capture: dropped 3 dense layers, whose ids are all 0: layer 0, 3, 5"]
    for sizes in [5, 6, 7], [0, 5, 6, 0, 7, 0]:
        assert picks.with_sizes(sizes).expert_bytes() == [5, 6, 7]
    with pytest.raises(InputError, match="probably broken"):
        read(form(routed * 0))


def test_an_error_gives_the_layers_number_in_the_capture():
    ids = np.insert(IDS, 0, 0, axis=1)
    ids[7, 2] = 0
    with pytest.raises(InputError, match="token 7, layer 2: expert id 0 appears twice"):
        read(npy(ids))


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda field: field,
        lambda field: {"text": "a", "meta_info": field},
        lambda field: {"routed_experts": None, "choices": [{"index": 0, **field}]},
        lambda field: {"choices": [{"sglext": field}]},
    ],
)
@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (lambda ids: encoded(npy(ids.astype("u1"))), {}),
        (lambda ids: encoded(ids.astype("<i4").tobytes()), {"layers": 3, "top_k": 4}),
        (np.ndarray.tolist, {}),
    ],
)
def test_responses(wrapped, form, shape):
    lines = [json.dumps(wrapped({"routed_experts": form(part)})) for part in (IDS[:7], IDS[7:])]
    assert read("\ufeff" + "\r\n\r\n".join(lines), **shape).ids.tolist() == IDS.tolist()


def test_a_flat_capture_is_imported_with_its_shape():
    Path("flat.jsonl").write_text(json.dumps({"routed_experts": encoded(IDS.astype("<i4").tobytes())}))
    assert "give the model's --layers" in servecheck("cache", "import", "flat.jsonl", "t.q4rt").stderr
    servecheck("cache", "import", "flat.jsonl", "t.q4rt", "--layers", 3, "--top-k", 4)
    assert ids_of(read_trace("t.q4rt")).tolist() == IDS.tolist()


def test_an_ids_only_trace_gives_its_top_k_even_above_10():
    Path("wide.npy").write_bytes(npy(np.array([[Random(token).sample(range(30), 12)] for token in range(80)])))
    import_capture(Source("wide.npy"), Path("t.q4rt"))
    done = servecheck("cache", "replay", "t.q4rt", "NONE", 14, "lru", 0, 0)
    assert (done.stdout, done.stderr) == (replay(read_trace("t.q4rt"), Options(14, top_k=12)).line() + "\n", "")


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n\r\n"),
        "My run\n" + TABLE.upper().replace(",", ";").replace("0.5", "0,5").replace("\n", ";;\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", ").replace("\n", "\r"),
        "".join(",".join(f'"{cell}"' for cell in line.split(",")[::-1]) + "\n" for line in TABLE.splitlines()),
        "".join([HEAD[4], *ROWS[::-1], *HEAD[:4]]),
        TABLE.replace("\n0,1,2,", "\n0,Decode,0.0,").replace("\n0,0,", "\n0,prefill,"),
    ],
)
def test_a_route_table_as_people_save_it(text):
    picks = read(text)
    assert picks.ids.tolist() == [[[3, 2], [65535, 65535]], [[2, 4], [7, 0]], [[4, 1], [0, 5]]]
    assert (picks.layers, picks.experts, picks.prompts, picks.expert_bytes()) == ([1, 2], 9, [(0, 2)], [100, 300])


PICKS = [(token, layer, int(expert)) for token in range(20) for layer in range(3) for expert in IDS[token, layer]]
RECORDS = [(token, layer, IDS[token, layer].tolist()) for token in range(20) for layer in range(3)]
TEXTS = ["##ing", "#", "a,b", "\n", '"', " ", "7", "layer=1", "é"]


def as_csv(header, cells, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header.split(), *(cells(*pick) for pick in PICKS)])
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAME_PICKS = {
    "text-first": as_csv("text pos layer expert", lambda token, *rest: (TEXTS[token % 9], token, *rest)),
    "text-quoted": as_csv("text pos layer expert", lambda token, *rest: (TEXTS[token % 9], token, *rest), quoting=1),
    "text-as-token": as_csv("token_idx token layer expert", lambda token, *rest: (token, TEXTS[token % 9], *rest)),
    "ids-beside-pos": as_csv("token pos layer expert", lambda token, *rest: (token * 7919 % 5003, token, *rest)),
    "text-request-ids": as_csv(
        "request_id pos layer expert", lambda token, *rest: (f"cmpl-{'za'[token // 10]}", token % 10, *rest)
    ),
    "camel-case": as_csv("tokenIdx layerId expertId", lambda *pick: pick),
    "line-for-each-layer": as_lines({"layer_idx": at, "token_idx": t, "selected_ids": ids} for t, at, ids in RECORDS),
    "whole-floats": as_lines({"layer": 1.0 * at, "pos": 1.0 * t, "picks": ids} for t, at, ids in RECORDS),
    "lines-without-positions": as_lines({"layer": layer, "topk_ids": ids} for _, layer, ids in RECORDS),
    "line-for-each-pick": as_lines({"pos": token, "layer": layer, "expert": each} for token, layer, each in PICKS),
    "one-response-aborted": as_lines({"routed_experts": each} for each in (IDS[:7].tolist(), None, IDS[7:].tolist())),
    "first-response-failed": as_lines([{"error": "busy"}, {"choices": [{"routed_experts": IDS.tolist()}]}]),
}


@pytest.mark.parametrize("name", SAME_PICKS)
def test_every_form_of_capture_gives_the_same_picks(name):
    assert read(SAME_PICKS[name]).ids.tolist() == IDS.tolist()


def test_skipped_responses_are_counted():
    assert read(SAME_PICKS["one-response-aborted"]).notes == ["capture: skipped 1 line without picks, from line 2"]


def test_import_leaves_out_the_tokens_that_a_trace_cannot_hold():
    Path("routes.csv").write_text(TABLE)
    shape, (note,) = import_capture(Source("routes.csv"), Path("t.q4rt"))
    assert shape == (2, 2, 9, 2)
    assert ids_of(read_trace("t.q4rt")).tolist() == [[[2, 4], [7, 0]], [[4, 1], [0, 5]]]
    assert "left out 1 token " in note


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{'descr'", {}, "not a whole .npy"),
        (npy(IDS).replace(b"(20, 3, 4), }" + b" " * 12, b"(20000000000000, 3, 4), }"), {}, "the header claims"),
        (npy(IDS - 1), {}, "expert id -1"),
        (npy(IDS + 65535), {}, "out of range"),
        (npy(IDS), {"layers": 4}, "has 3 layers, but --layers is 4"),
        (npy(IDS), {"top_k": 2}, "has 4 picks per token"),
        (gzip.compress(b'{"layers": [[1]]}'), {}, "unpack it first"),
        ('{"layers": [' + "[]," * 2**20 + "[]]}", {}, "line 1: more than the limit"),
        ('{"routed_experts": "a b!"}', {}, "not base64"),
        ('{"routed_experts": "AAAAAA=="}', {"layers": 3, "top_k": 4}, "4 bytes, which is not a whole number"),
        ('{"routed_experts": ""}', {"layers": 3, "top_k": 4}, "no tokens"),
        ("", {}, "no tokens"),
        ("".join(HEAD), {}, "no tokens"),
        (TABLE.replace(",expert,", ",who,"), {}, "line 5: no column named expert"),
        (TABLE.replace("weight", "layer"), {}, "two columns are called layer"),
        (TABLE[:-10], {}, "line 15: 6 cells"),
        (TABLE.replace(",7,", ",-7,"), {}, "line 10: expert must be a whole number"),
        (TABLE.replace(",7,", ",9,"), {}, "token 1, layer 2: expert id 9"),
        (TABLE.replace("\n0,1,2,", "\n0,2,2,"), {}, "line 12: phase must be"),
        (TABLE.replace("=300", "=3,000"), {}, "line 4: expert_bytes must be a whole number"),
        (TABLE + "# layer=1 expert_bytes=7", {}, "line 16: layer 1's experts take 7 bytes, but 100"),
        (TABLE * 2, {}, "line 21: has the same step, layer and slot as line 6"),
        (as_csv("token layer expert", lambda token, *rest: (token * 97, *rest)), {}, "look like token ids"),
        (as_csv("token layer expert", lambda _, *rest: ("the", *rest)), {}, "add a column named pos"),
        ('{"layers": [[1]]}\n{"layers": null}', {}, "line 2: no field 'layers'"),
        (as_lines({"layer": layer, "picks": [1]} for layer in (0, 1, 0)), {}, "different numbers of tokens"),
        ("pos,layer,expert\n0,0,1\n#REF!,0,2\n", {}, "line 3: pos must be a whole number"),
        (TABLE.encode("utf-16"), {}, "not UTF-8"),
        ("step,layer,expert\n" + "".join(f"{n},{n},1\n" for n in range(5000)), {}, "5000 rows are far too few"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_probabilities_become_logits_and_logits_stay():
    logits = np.random.default_rng(0).standard_normal((5, 2, 8), np.float32)
    scores = logits.copy()
    scores[:, 1] = np.exp(logits[:, 1]) / np.exp(logits[:, 1]).sum(-1, keepdims=True)
    found = as_logits(scores, 8)
    assert (found[:, 0] == logits[:, 0]).all()
    assert np.allclose(np.diff(found[:, 1]), np.diff(logits[:, 1]), atol=1e-5)


def test_zeros_that_hide_the_runners_up_are_refused():
    scores = np.array([[[0, 0.25, 0, 0.75]]], np.float32)
    assert as_logits(scores, 2)[0, 0, 1::2] == pytest.approx(np.log([0.25, 0.75]))
    with pytest.raises(InputError, match=r"hides the runners-up.*--top-m 2"):
        as_logits(scores, 3)
