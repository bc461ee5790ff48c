"""Larger shapes, policy names, options and warnings."""

import json

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.target import CacheInput, CacheRun, Simulator
from servecheck.conformance.cases import Case, each_vector, fail, not_applicable, require
from servecheck.conformance.process.command import Completed
from servecheck.reference.cache.result import RESULT_FORMAT
from servecheck.reference.findings import Finding
from servecheck.reference.text import printable
from servecheck.vectors.store import Vector, load


@each_vector(load("cache", "large"))
def test_large(vector: Vector, cache_run: CacheRun, servecheck_case: Case) -> None:
    judge.check_result(cache_run, judge.require_exit(servecheck_case, cache_run), vector.catches)


@each_vector(load("cache", "option"))
def test_option(vector: Vector, cache_run: CacheRun, cache_reads_options: bool, servecheck_case: Case) -> None:
    done, options = judge.require_exit(servecheck_case, cache_run), vector.input.get("options", [])
    document = _our_json(done) if "--json" in options else None
    if "--json" in options:
        offered = document is not None
    elif judge.refused(done):
        offered = not vector.expect.get("may_refuse")
    else:
        offered = not options or cache_reads_options or not judge.prints(done, vector.expect["line_without_options"])
    if not offered:
        wanted = " ".join(options) or vector.input["arguments"][1]
        servecheck_case.note(Finding("cache.command.options-offered", f"{wanted} to work", judge.summary(done)))
        not_applicable(f"the simulator does not offer {wanted}")
    if document is None:
        judge.check_result(cache_run, done, vector.catches)
    else:
        _check_layers(document["layers"], vector)


def _our_json(done: Completed) -> dict[str, object] | None:
    """The output as the spec's JSON document, or None. A simulator may have a --json of its own with another format."""
    try:
        document = json.loads(done.stdout)
    except (ValueError, RecursionError):
        return None
    ours = isinstance(document, dict) and document.get("format") == RESULT_FORMAT and "layers" in document
    return document if ours and not done.exit_code else None


def _check_layers(layers: object, vector: Vector) -> None:
    expected = vector.expect["layers"]
    if not isinstance(layers, list) or len(layers) != len(expected):
        fail(f"a list of {len(expected)} layers", printable(repr(layers), 200))
    for index, (layer, counts) in enumerate(zip(layers, expected, strict=True)):
        holds = isinstance(layer, dict) and all(layer.get(name) == count for name, count in counts.items())
        require(holds, json.dumps(counts), printable(repr(layer), 200), where=f"layer {index}", field="stdout")


@each_vector(load("cache", "warning"))
def test_warning(vector: Vector, cache_run: CacheRun, cache_simulator: Simulator, servecheck_case: Case) -> None:
    """The output is compared with a run that needs no warning, so a line that is always printed does not count."""
    done = judge.require_exit(servecheck_case, cache_run)
    if done.exit_code:
        fail(vector.expect["line"], judge.summary(done), rule="cache.command.line")
    control_id = "footer-10" if "cache.warn.default-top-k" in vector.rules else "lru"
    control = cache_simulator.run(CacheInput.of(next(each for each in load("cache", "valid") if each.id == control_id)))
    new_lines = judge.stderr_lines(done) - judge.stderr_lines(control.done)
    actual = "only lines that it also prints for a faultless trace" if done.stderr.strip() else "none"
    require(new_lines, "a warning on stderr", actual, field="stderr")
