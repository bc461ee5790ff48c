"""Checks gate-config.json and the engine's print-config.json against each other and against the profile."""

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.profile import kv_bytes

PRINTED = "print-config.json"


def check_configs(run: BenchmarkRun) -> Field:
    """Returns print-config.json, the configuration that the engine printed. It is empty if the bundle needs none."""
    _, findings, profile, config = run
    printed = _printed(run)

    def if_required(field: Field) -> Field:
        """Under gate schema 5 a field may be missing, and is then not compared."""
        return field.optional if run.is_schema_5 else field

    findings.equal("gate.config.profile", config["engine"], profile["engine"])
    findings.equal("gate.config.profile", config["repetitions"], profile["repetitions"])
    findings.equal("gate.config.profile", if_required(printed["engine"]), profile["engine"])
    for key in profile.value.get("print_config", ()):
        findings.equal("gate.config.profile", printed[key], profile["print_config"][key])
    for key in profile.value.get("kernels", ()):
        findings.contains("gate.config.profile", printed[key], profile["kernels"][key])
    for key in ("model", "context", "kv_type"):
        findings.equal("gate.config.agree", if_required(config[key]), if_required(printed[key]))
    if "kv_terms" in profile.value and (context := printed["context"]):
        if context.optional:
            size = Field(f"the profile's terms at context {context.value}", kv_bytes(profile, int(context.value)))
            findings.equal("gate.config.kv-bytes", printed["kv_bytes"], size)
        else:
            findings.add(
                "gate.config.kv-bytes",
                context,
                "a context size, from which the profile's kv_terms give the KV cache's size",
            )
    if config["schema_version"] and config["schema_version"].value in (2, 3, 4) and "sleep_assertion" in profile.value:
        findings.equal("gate.config.host-policy", config["host_policy"]["sleep_assertion"], profile["sleep_assertion"])
    return printed


def _printed(run: BenchmarkRun) -> Field:
    if not run.is_schema_5:
        return run.bundle.document(PRINTED, "print-config")
    if PRINTED in run.bundle.names or any(map(run.profile.value.get, ("print_config", "kernels", "kv_terms"))):
        return run.bundle.document(PRINTED, "print-config-gate5")
    return Field(PRINTED, {})
