"""Workers around the transformer drafter that keep every rule, however they round. Each must pass."""

from tests.dspk.faults.edits import SAMPLED
from tests.dspk.variant import variant

LEGAL_TRANSFORMERS = {
    "transformer": variant("", drafter="Transformer"),
    "transformer-exact": variant("", drafter="ExactTransformer"),
    "transformer-jittery": variant("", drafter="JitteryTransformer"),
    "transformer-sharp": variant("", drafter="SharpTransformer"),
    "transformer-faint": variant("", drafter="FaintTransformer", shape={"window": 32, "max_rows_per_step": 128}),
    "transformer-sampled": variant("", drafter="Transformer", **SAMPLED),
    "transformer-jittery-sampled": variant("", drafter="JitteryTransformer", **SAMPLED),
}
