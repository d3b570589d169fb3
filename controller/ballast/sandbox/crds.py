"""The CRDs that the sandbox serves: Ballast's own, and schemaless stand-ins for Argo CD's."""

from ballast.sandbox.api import Json
from ballast.views.crd import manifest


def definitions() -> list[Json]:
    return [
        schemaless("Application", "v1alpha1"),
        schemaless("AppProject", "v1alpha1"),
        schemaless("ArgoCD", "v1beta1"),
        manifest(),
    ]


def schemaless(kind: str, version: str, status: bool = False) -> Json:
    # As in Argo CD, an Application has no status subresource: its status changes its generation.
    plural = f"{kind.lower()}s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "schema": {"openAPIV3Schema": anything},
                    "subresources": {"status": {}} if status else {},
                }
            ],
        },
    }
