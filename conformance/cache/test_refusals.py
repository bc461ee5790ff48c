"""Input that must be refused."""

import re

from servecheck.conformance.cache import judge
from servecheck.conformance.cache.target import CacheRun
from servecheck.conformance.cases import Case, each_vector, require
from servecheck.vectors.store import Vector, load

SAYS_WHY = "cache.refuse.says-why"


@each_vector(load("cache", "refusal"))
def test_refusal(vector: Vector, cache_run: CacheRun, servecheck_case: Case) -> None:
    done = judge.require_exit(servecheck_case, cache_run)
    actual = f"figures on stdout, with exit code {done.exit_code}" if done.exit_code else judge.summary(done)
    require(judge.refused(done), "a refusal", actual, where=vector.id.replace("-", " "), field="exit")
    require(done.stderr.strip(), "the cause on stderr", "nothing", rule=SAYS_WHY, field="stderr")
    if names := vector.expect.get("names"):
        found = set(re.findall(r"[0-9]+", done.stderr))
        wanted = "token {}, layer {} and id {} in the message".format(*names)
        require(found >= set(map(str, names)), wanted, judge.summary(done), rule=SAYS_WHY, field="stderr")
