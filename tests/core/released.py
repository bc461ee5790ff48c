"""The rule ids and case ids that users may have in their files. `python -m tests.core.released` adds new ones."""

from pathlib import Path

from servecheck import runner
from servecheck.reference.files import write_text
from servecheck.spec.rules import all_rules

LIST = Path(__file__).parent / "stored" / "released-ids.txt"


def released_ids():
    return set(LIST.read_text().split()) if LIST.exists() else set()


def current_ids(cases):
    return {*all_rules(), *(case.id for case in cases)}


if __name__ == "__main__":
    report = runner.run(list_only=True)
    if report.errors:
        raise SystemExit("\n".join(report.errors))
    released, current = released_ids(), current_ids(report.cases)
    write_text(LIST, "".join(f"{name}\n" for name in sorted(released | current)))
    print(f"{LIST.name}: {len(current - released)} ids added")
