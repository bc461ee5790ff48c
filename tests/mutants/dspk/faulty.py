"""Workers that each break one MUST. A case of that rule must catch each."""

from tests.mutants.dspk.faults.drafts import DRAFTS, PP3Q
from tests.mutants.dspk.faults.frames import FRAMES, TRANSPORT
from tests.mutants.dspk.faults.sessions import SESSIONS
from tests.mutants.dspk.faults.steps import REPLIES, STEPS
from tests.mutants.dspk.faults.transformer import TRANSFORMER

FAULTS = TRANSPORT | FRAMES | SESSIONS | STEPS | REPLIES | DRAFTS | TRANSFORMER | PP3Q
