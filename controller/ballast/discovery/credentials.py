"""Keeps the credentials in a cluster's URL or name out of everything that Ballast shows or stores.

That takes two steps. Each decoder puts a *digest* in a credential's place, so that a Secret, its
Applications and the pods' metrics still name one cluster. But anyone who sees a digest can check a
guess against it. So once they are joined, the digest gives way to a *stand-in*, which is made from
the name of the cluster's Secret and says nothing of the credential.
"""

import hashlib
import re

from ballast.model.names import masked

_DIGEST = re.compile(r"redacted-(?:[0-9a-f]{4}|[0-9a-f]{12})(?![0-9a-f])")
_REDACTED = re.compile(rf"{_DIGEST.pattern}|redacted-[0-9a-f]{{10}}")
_SCHEME = re.compile(r"(?:[^/@]*://)?")
_USERINFO = re.compile(r"^[^/]*(?=@)")
# A password may hold a slash. What follows a colon starts one, unless it is a domain's port.
_SLASHED_USERINFO = re.compile(
    r"^(?![^:/?#@]*\.[^:/?#@]*:[0-9]+[/?#])[^:/?#\[]*:[^/]*/.*(?=@)", re.DOTALL
)
_LOGIN = re.compile(r"(?:[^/@]*://)?[^:/?#\[]*:(?!//|[0-9]+[/?#])[^@\s]*@")
_NAMED_LOGIN = re.compile(r"[^:/@\s]+:[^:\s]+@")
# Any parameter may be a credential, but for those that name an alias, and the very short.
_SECRET_PARAMETER = re.compile(r"([?&#;](?!(?:part|alias|cluster|shard)=)[^?&#;=]*=)([^&#]{3,})")


def _digest(credential: str, digits: int = 12) -> str:
    """Return the digest of a credential. A digest or a stand-in is returned unchanged."""
    if _REDACTED.fullmatch(credential):
        return credential
    digest = hashlib.sha256(credential.encode(errors="surrogatepass")).hexdigest()
    return f"redacted-{digest[:digits]}"


def _without_secret_parameters(text: str) -> str:
    # A password may look like parameters, and is left for `_without_userinfo` to mask whole.
    at = login.end() if (login := _LOGIN.match(text)) else 0
    return text[:at] + _SECRET_PARAMETER.sub(lambda found: found[1] + _digest(found[2]), text[at:])


def _without_userinfo(address: str) -> str:
    address = _SLASHED_USERINFO.sub(lambda found: _digest(found[0]), address)
    # States that earlier releases stored are keyed by a four-digit digest here.
    return _USERINFO.sub(lambda found: _digest(found[0], 4), address, count=1)


def server_url(text: str) -> str:
    """Return the URL by which Ballast knows a cluster.

    Trailing slashes are dropped, as Argo CD drops them. Each credential is replaced by its digest,
    so URLs that differ only in a credential remain different clusters.
    """
    url = text.rstrip("/")
    if "=" in url:
        url = _without_secret_parameters(url)
    if "@" not in url:
        return url
    _, address = _SCHEME.split(url, maxsplit=1)
    return url.removesuffix(address) + _without_userinfo(address)


def cluster_name(text: str) -> str:
    """Return a cluster's name with any credential replaced by its digest.

    A name is often a URL. One such as admin@prod is a kubeconfig context's, and stays as it is.
    """
    name = _without_secret_parameters(text)
    before, separator, address = name.partition("://")
    if separator:
        return before + separator + _without_userinfo(address)
    return _without_userinfo(name) if _NAMED_LOGIN.match(name) else name


def with_stand_ins(text: str, label: str) -> str:
    """Return the text with the stand-in of `label`, such as a Secret's name, for each digest."""
    if "redacted-" not in text:
        return text
    return _DIGEST.sub(f"redacted-{hashlib.sha256(label.encode()).hexdigest()[:10]}", text)


def shown(name: str) -> str:
    """Return a name or a URL as a message may show it, where no two need to be told apart."""
    return masked(cluster_name(name))


def has_credential(text: str) -> bool:
    """Return whether any URL in the text holds a credential."""
    return any(cluster_name(url) != url for url in re.findall(r"\w+://[^\s'\",]+", text))
