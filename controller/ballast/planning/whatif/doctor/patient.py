"""All that a diagnosis is made from."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ballast.model.objects import ClusterSecret, Ref
from ballast.model.problems import Problem
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.planning.whatif.preview import Previewed


class Shell(Struct, frozen=True):
    """Writes commands that reach the cluster that was examined, whatever a name holds."""

    namespace: str
    context: str | None = None
    kubeconfig: str | None = None

    def run(self, program: str, *words: object) -> str:
        context = "--kube-context" if program == "helm" else "--context"
        given = {"-n": self.namespace, context: self.context, "--kubeconfig": self.kubeconfig}
        flags = [word for flag, value in given.items() if value for word in (flag, value)]
        return shlex.join([program, *flags, *map(str, words)])

    def kubectl(self, verb: str, about: Ref, *words: object) -> str:
        return self.run("kubectl", *verb.split(), f"{about.kind.lower()}/{about.name}", *words)

    def patch(self, about: Ref, change: object, *words: str) -> str:
        form = "json" if isinstance(change, list) else "merge"
        body = json.dumps(change, separators=(",", ":"))
        return self.kubectl("patch", about, *words, f"--type={form}", "-p", body)


class Surroundings(Struct, frozen=True):
    """What only the live cluster tells."""

    # Of the install, the running operator, and the reader's own rights.
    problems: tuple[Problem, ...] = ()
    # The kinds that may not be listed, as kubectl names them, and whether that is cluster-wide.
    forbidden: Mapping[str, bool] = {}
    # Without them any other finding would be a guess.
    blind: bool = False
    # The version at which MutatingAdmissionPolicy is served, or "". None: unknown.
    admission_api: str | None = None
    leader: str | None = None
    live: bool = False


class Patient(Struct, frozen=True):
    snapshot: Snapshot
    around: Surroundings
    shell: Shell
    clusters: Sequence[Previewed]
    report: Report
    # By Secret name, each cluster and that Secret.
    secrets: Mapping[str, tuple[Previewed, ClusterSecret]]

    def configure(self, values: Mapping[str, object]) -> Iterator[str]:
        """Sets values of the chart. Before an install there is nothing to change yet."""
        flags = [word for name, value in values.items() for word in _helm_flag(name, value)]
        if self.snapshot.policy is None:
            yield f"# Install the chart with {shlex.join(flags)}"
            return
        yield "# Without a Helm release, set the same values where you install Ballast."
        upgrade = ("upgrade", "ballast", "charts/ballast", "--reset-then-reuse-values")
        yield self.shell.run("helm", *upgrade, *flags)


def _helm_flag(name: str, value: object) -> tuple[str, str]:
    text = json.dumps(value, separators=(",", ":"))
    plain = text.strip('"')
    # --set gives commas, brackets and backslashes a meaning.
    return ("--set", f"{name}={plain}") if plain.isalnum() else ("--set-json", f"{name}={text}")
