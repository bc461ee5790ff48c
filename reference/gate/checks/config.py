"""The two configurations, against each other and the profile."""

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.profile import kv_bytes

PRINTED = "print-config.json"


def check_configs(run: Run) -> Field:
    """Returns the engine's own account of itself, which is empty if the bundle need not have one."""
    _, faults, profile, gate = run
    printed = _printed(run)

    def stated(field: Field) -> Field:
        return field.optional if run.is_open else field

    faults.equal("gate.config.profile", gate["engine"], profile["engine"])
    faults.equal("gate.config.profile", gate["repetitions"], profile["repetitions"])
    faults.equal("gate.config.profile", stated(printed["engine"]), profile["engine"])
    for key in profile.value.get("print_config", ()):
        faults.equal("gate.config.profile", printed[key], profile["print_config"][key])
    for key in profile.value.get("kernels", ()):
        faults.contains("gate.config.profile", printed[key], profile["kernels"][key])
    for key in ("model", "context", "kv_type"):
        faults.equal("gate.config.agree", stated(gate[key]), stated(printed[key]))
    if "kv_terms" in profile.value and (context := printed["context"]):
        if context.optional:
            size = Field(f"the profile's terms at context {context.value}", kv_bytes(profile, int(context.value)))
            faults.equal("gate.config.kv-bytes", printed["kv_bytes"], size)
        else:
            faults.add("gate.config.kv-bytes", context, "the context that the profile's KV terms need")
    if gate["schema_version"] and gate["schema_version"].value in (2, 3, 4) and "sleep_assertion" in profile.value:
        faults.equal("gate.config.host-policy", gate["host_policy"]["sleep_assertion"], profile["sleep_assertion"])
    return printed


def _printed(run: Run) -> Field:
    if not run.is_open:
        return run.bundle.document(PRINTED, "print-config")
    if PRINTED in run.bundle.names or any(map(run.profile.value.get, ("print_config", "kernels", "kv_terms"))):
        return run.bundle.document(PRINTED, "print-config-gate5")
    return Field(PRINTED, {})
