"""Workers that each break one MUST. A case of that rule must catch each."""

from tests.dspk.faults.drafts import DRAFTS, PP3Q
from tests.dspk.faults.frames import FRAMES, TRANSPORT
from tests.dspk.faults.sessions import SESSIONS
from tests.dspk.faults.steps import REPLIES, STEPS
from tests.dspk.faults.transformer import TRANSFORMER

FAULTS = TRANSPORT | FRAMES | SESSIONS | STEPS | REPLIES | DRAFTS | TRANSFORMER | PP3Q
