"""`python -m tools.released` records new ids and names, which tests then keep from changing, and writes the stub."""

import json
from pathlib import Path

from servecheck import runner
from servecheck.reference.files import write_text
from servecheck.spec.rules import all_rules
from tools.stub import STUB, stub_text
from tools.surface import current_surface, still_callable

LIST = Path(__file__).parent.parent / "tests/core/stored/released-ids.txt"
SURFACE = LIST.with_name("released-names.json")


def released_ids():
    return set(LIST.read_text().split()) if LIST.exists() else set()


def released_surface():
    return json.loads(SURFACE.read_text())


def current_ids(cases):
    return {*all_rules(), *(case.id for case in cases)}


if __name__ == "__main__":
    write_text(STUB, stub_text())
    report = runner.run(list_only=True)
    if report.errors:
        raise SystemExit("\n".join(report.errors))
    released, current = released_ids(), current_ids(report.cases)
    write_text(LIST, "".join(f"{name}\n" for name in sorted(released | current)))
    print(f"{LIST.name}: {len(current - released)} ids added")
    recorded = released_surface()
    # A change that breaks a call is not recorded, so that its test goes on failing.
    fitting = {name: new for name, new in current_surface().items() if still_callable(recorded.get(name, new), new)}
    write_text(SURFACE, json.dumps(recorded | fitting, indent=0, sort_keys=True) + "\n")
    print(f"{SURFACE.name}: {len(fitting.keys() - recorded.keys())} names added")
