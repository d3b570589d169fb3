"""The fixes for what Ballast, or the user of doctor, cannot reach."""

from collections.abc import Iterator

from msgspec import to_builtins

from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause, Problem
from ballast.planning.whatif.doctor.patient import Patient, Shell


def _grant(shell: Shell, role: str, name: str, verb: str, resources: str) -> Iterator[str]:
    yield "# Have an administrator run these, with your name for YOU:"
    yield shell.run("kubectl", "create", role, name, f"--verb={verb}", f"--resource={resources}")
    yield shell.run("kubectl", "create", f"{role}binding", name, f"--{role}={name}", "--user=YOU")


def rights(problem: Problem, patient: Patient) -> Iterator[str]:
    shell, forbidden = patient.shell, patient.around.forbidden
    for wide in sorted(set(forbidden.values())):
        kinds = ",".join(sorted(kind for kind, each in forbidden.items() if each is wide))
        yield from _grant(shell, "clusterrole" if wide else "role", "ballast-reader", "list", kinds)
    if forbidden:
        return
    values: dict[str, object] = {}
    if set(patient.snapshot.argo.app_namespaces) - {shell.namespace}:
        values["rbac.applicationsInAnyNamespace"] = True
    if policy := patient.snapshot.policy:
        yield "# If a right is missing: the chart grants those that its copy of the policy needs."
        yield "# If the Role was edited by hand, Helm 4 also needs --force-conflicts."
        spec = policy.spec
        needing = {
            "mode": spec.mode,
            "moves.nudge": spec.moves.nudge,
            "split": to_builtins(spec.split),
            "scaling.mode": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.mode,
            "scaling.maxShards": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.max_shards,
            "weights.nodeLabel": spec.weights.node_label,
        }
        values |= {f"policy.spec.{name}": value for name, value in needing.items() if value}
    if values:
        yield from patient.configure(values)


def metrics(problem: Problem, patient: Patient) -> Iterator[str]:
    if "pods/proxy" in problem.message:
        yield from _grant(patient.shell, "role", "pod-proxy", "get", "pods/proxy")
    else:
        yield "# One of these may close the controller's metrics port:"
        yield patient.shell.run("kubectl", "describe", "networkpolicies")


def operator(problem: Problem, patient: Patient) -> Iterator[str]:
    if problem.reason is Cause.NOT_RUNNING and problem.advice:
        yield from _grant(patient.shell, "role", "ballast-status", "get", "leases,configmaps")
    else:
        ours = "app.kubernetes.io/name=ballast"
        yield patient.shell.run("kubectl", "logs", "-l", ours, "--tail=200")
