"""ServiceAccounts with chosen rights, and their real tokens."""

from ballast.demo.api import path_of


def rule(resources, verbs, group=""):
    """An RBAC rule from words: `rule("secrets configmaps", "get list watch")`."""
    return {
        "apiGroups": group.split() or [""],
        "resources": resources.split(),
        "verbs": verbs.split(),
    }


def token_of(home, account):
    """A token of an existing ServiceAccount. Deleting the account revokes it within seconds."""
    request = home.api.create(home.path("serviceaccounts", f"{account}/token"), {"spec": {}})
    return request["status"]["token"]


def token_with(home, rules, cluster_rules=(), account="limited"):
    """A token that has `rules` in the namespace, `cluster_rules` everywhere, and no other right.

    Use it as `plane.kubeconfig(argocd.namespace, token=...)`. The Role has the account's name.
    """
    home.create("serviceaccounts", {"metadata": {"name": account}})
    subject = {"kind": "ServiceAccount", "name": account, "namespace": home.namespace}
    for kind, name, namespace, granted in (
        ("Role", account, home.namespace, rules),
        ("ClusterRole", f"{home.namespace}-{account}", "", cluster_rules),
    ):
        named = {"metadata": {"name": name}}
        binding = {"subjects": [subject], "roleRef": {"kind": kind, "name": name}}
        home.api.create(path_of(f"{kind.lower()}s", "", namespace), named | {"rules": granted})
        home.api.create(path_of(f"{kind.lower()}bindings", "", namespace), named | binding)
    return token_of(home, account)
