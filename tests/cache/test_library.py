"""The layouts, the reader and writer, and the golden vectors against the model."""

import numpy as np
import pytest

from servecheck.conformance.cache.target import CacheInput
from servecheck.reference.cache import Options, model, parse_trace, read_trace, replay, write_trace
from servecheck.reference.cache.keep import parse_keep_map
from servecheck.reference.cache.q4rt import trace as reader
from servecheck.reference.errors import InputError, UsageError
from servecheck.spec.cache import layouts
from servecheck.spec.layout import fields
from servecheck.vectors.cache.builder import expectation
from servecheck.vectors.store import golden_folder, load

IDS, LOGITS = np.array([[[3, 1], [0, 2]]]), np.array([[[1.5, -2.0], [6e-8, 0.0]]])


def test_the_readers_limits_are_those_of_the_header_fields():
    highest = {field.name: 256**field.size - 1 for field in fields(layouts.HEADER)}
    assert list(highest) == ["magic", "version", "layers", "experts", "top_m", "tokens"]
    assert highest["layers"] == highest["experts"] == highest["top_m"] == reader.MAX_DIMENSION
    assert highest["tokens"] == reader.MAX_TOKENS


def test_a_written_trace_follows_the_layouts_and_reads_back(tmp_path):
    path = tmp_path / "t.q4rt"
    assert write_trace(path, 4, [(IDS, LOGITS)] * 2) == 2
    records = [layouts.record(2).build({"ids": IDS[0, n].tolist(), "logits": LOGITS[0, n].tolist()}) for n in (0, 1)]
    header = layouts.HEADER.build({"layers": 2, "experts": 4, "top_m": 2, "tokens": 2})
    assert path.read_bytes() == header + b"".join(records) * 2
    assert read_trace(path).record(1, 1) == ((0, 2), (2**-24, 0.0))
    assert not read_trace(path).ids_only


def test_the_layout_of_a_whole_file_parses_and_builds_what_the_writer_writes(tmp_path):
    write_trace(tmp_path / "t.q4rt", 4, [(IDS, LOGITS)] * 3, top_k=1)
    parsed = layouts.TRACE.parse_file(tmp_path / "t.q4rt")
    assert (parsed.tokens, parsed.footer.top_k) == (3, 1)
    assert (parsed.records[2][0].ids, parsed.records[2][0].logits) == ([3, 1], [1.5, -2])
    assert layouts.TRACE.build(parsed) == (tmp_path / "t.q4rt").read_bytes()
    without_footer = layouts.TRACE.build({"header": parsed.header, "records": parsed.records})
    assert (parse_trace(without_footer).tokens, parse_trace(without_footer).top_k) == (3, None)


@pytest.mark.parametrize("name", ["count-0", "count-70", "count-81", "half-token", "junk", "magic", "footer-6"])
def test_the_layout_and_the_reader_find_the_same_records(name):
    path = golden_folder("cache") / "assets" / f"{name}.q4rt"
    parsed, trace = layouts.TRACE.parse_file(path), read_trace(path)
    assert [tuple(token[1].ids) for token in parsed.records] == [record.ids for record in trace.layer(1)]
    assert (parsed.footer and parsed.footer.top_k) == trace.top_k


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([(IDS, LOGITS), (IDS + 1, LOGITS)], "token 1, layer 0: expert id 4"),
        ([(IDS - 1, None)], "token 0, layer 1: expert id -1"),
        ([(IDS // 4, None)], "appears twice"),
        ([(IDS, -LOGITS)], "best comes first"),
        ([(IDS, LOGITS * 1e6)], "is inf"),
        ([(IDS, None), (IDS[:, :1], None)], "token 1: 1 layers"),
        ([(LOGITS, None)], "integer ids"),
        ([], "no tokens"),
    ],
)
def test_the_writer_refuses_and_keeps_the_old_file(tmp_path, chunks, message):
    path = tmp_path / "t.q4rt"
    path.write_bytes(b"old")
    with pytest.raises((InputError, UsageError), match=message):
        write_trace(path, 4, chunks)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_keep_map_error_names_line_layer_and_word():
    trace = parse_trace(layouts.HEADER.build({"layers": 2, "experts": 4, "top_m": 1, "tokens": 1}) + bytes(8))
    assert parse_keep_map("2 3 0\r\n0 anything", trace) == ((3, 0), ())
    with pytest.raises(InputError, match=r"line 2: layer 1: '1,2'"):
        parse_keep_map("0\n2 1,2", trace)


@pytest.mark.parametrize("options", [{"top_k": 0}, {"warmup": -1}, {"decay": 0}, {"decay": 1.5}, {"bonus": 1e39}])
def test_options_out_of_range(options):
    with pytest.raises(UsageError):
        Options(12, **options)


def _vectors():
    for group in "valid", "large", "option", "warning":
        for vector in load("cache", group):
            is_long = vector.expect["picks"] > 200_000
            yield pytest.param(vector, id=f"{group}-{vector.id}", marks=[pytest.mark.slow] * is_long)


@pytest.mark.parametrize("vector", list(_vectors()))
def test_the_model_gives_each_vectors_counts(vector):
    assert expectation(CacheInput.of(vector).trace, vector.input, model.replay).items() <= vector.expect.items()


@pytest.mark.parametrize("simulate", [replay, model.replay])
def test_a_bad_record_is_named_even_in_a_trace_that_is_too_short(simulate):
    header = layouts.HEADER.build({"layers": 1, "experts": 4, "top_m": 1, "tokens": 1})
    with pytest.raises(InputError, match="token 0, layer 0: expert id 9"):
        simulate(parse_trace(header + b"\x09\0\0\0"), Options(1, top_k=1))
    with pytest.raises(InputError, match="none is left after a warm-up"):
        simulate(parse_trace(header + bytes(4)), Options(1, top_k=1, warmup=2**32))
