"""Black-box experiments on what a worker's drafts depend on. docs/drafts.md explains the method.

A `history` is a sequence of requests that ends in some drafts. The named ones are in `dead_data` and `routes`, and
`walk` makes random ones. `distance` compares two drafts, and `noise` measures how much the worker rounds.
`paired_runs` checks that data outside the window has no effect, `live_rows` that each row inside it has one, and
`comparison` that the draft is the same however the rows arrived.
"""

DRAFT_RULES = "dspk.draft."
"""How the id of every rule on drafts begins."""
DEAD_DATA, LIVE_DATA, ANY_ROUTE = "dspk.draft.dead-data", "dspk.draft.live-data", "dspk.draft.any-route"
CONSEQUENCES = {DEAD_DATA: {LIVE_DATA, ANY_ROUTE}, LIVE_DATA: {DEAD_DATA, ANY_ROUTE}, ANY_ROUTE: {LIVE_DATA}}
"""For a broken rule, the others that the same bug usually breaks.

A row in the wrong cell is unread, exposes a dead row, and depends on the route. A mere difference between routes does
not explain dead data, which is the more specific cause.
"""
