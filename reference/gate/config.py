"""The two configurations, against each other and the profile."""

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.profile import kv_bytes


def check_configs(run: Run, printed: Field) -> None:
    _, faults, profile, gate = run
    faults.equal("gate.config.profile", gate["engine"], profile["engine"])
    faults.equal("gate.config.profile", gate["repetitions"], profile["repetitions"])
    faults.equal("gate.config.profile", printed["engine"], profile["engine"])
    for key in profile["print_config"].value:
        faults.equal("gate.config.profile", printed[key], profile["print_config"][key])
    for key in profile["kernels"].value:
        faults.contains("gate.config.profile", printed[key], profile["kernels"][key])
    for key in ("model", "context", "kv_type"):
        faults.equal("gate.config.agree", gate[key], printed[key])
    if context := printed["context"]:
        size = Field(f"the profile's terms at context {context.value}", kv_bytes(profile, int(context.value)))
        faults.equal("gate.config.kv-bytes", printed["kv_bytes"], size)
    if gate["schema_version"] and gate["schema_version"].value >= 2 and "sleep_assertion" in profile.value:
        faults.equal("gate.config.host-policy", gate["host_policy"]["sleep_assertion"], profile["sleep_assertion"])
