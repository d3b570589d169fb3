"""Decodes Argo CD's cluster Secrets. Only this file sees their `data.config`, and it keeps none.

`decode_secret` turns a Secret's JSON into a ClusterSecret, which answers three questions:

- Which cluster is this? `data.server` and `data.name` say so, with any credential masked.
- Does Argo CD accept it? If not, the record has only a name and a `defect`.
- Which shard does it name, and who set that? `data.shard` has the value. The field managers and
  kubectl's last-applied annotation show its writers, from which `decide/ownership.py` tells
  Ballast's own values from other people's.
"""

import base64
from typing import Any

import msgspec

from ballast.discovery import wire
from ballast.discovery.credentials import cluster_name, server_url
from ballast.model import names
from ballast.model.objects import ClusterSecret, Ref


class _SecretMetadata(wire.ManagedMetadata):
    annotations: dict[str, str] | None = None


class _Data(wire.Wire):
    """msgspec decodes the base64 of a field that is typed as bytes."""

    server: bytes | None = None
    name: bytes | None = None
    shard: bytes | None = None
    config: bytes | None = None


class _Secret(wire.Wire):
    metadata: _SecretMetadata
    data: _Data | None = None
    immutable: bool | None = None


_decode = msgspec.json.Decoder(_Secret).decode


def decode_secret(raw: bytes) -> tuple[wire.Identity, ClusterSecret]:
    """Return a Secret's identity and its record, neither of which holds a credential."""
    secret = _decode(raw)
    metadata = secret.metadata
    data = secret.data or _Data()
    # The metadata itself is not returned, since the last-applied annotation may copy data.config.
    identity = wire.Identity(metadata.name, metadata.namespace, metadata.resource_version)
    if defect := _defect(data):
        # Argo CD lists a Secret that lacks only its server, so that one counts in its algorithms.
        ranked = not (data.server or b"").rstrip(b"/") and not _config_defect(data.config)
        return identity, ClusterSecret(metadata.name, metadata.uid, defect=defect, ranked=ranked)

    annotations = metadata.annotations or {}
    labels = metadata.labels or {}
    # The retry annotation is no setting, so it is taken out of those that the record keeps.
    retry = annotations.pop(names.RETRY, "")
    shard_text = None if data.shard is None else data.shard.decode(errors="replace")
    shard_managers = [each for each in metadata.managed_fields or () if _owns_shard(each)]
    return identity, ClusterSecret(
        name=metadata.name,
        uid=metadata.uid,
        server=server_url((data.server or b"").decode()),
        cluster_name=cluster_name((data.name or b"").decode()),
        shard_text=shard_text and shard_text[:100],
        shard=wire.go_integer(shard_text),
        shard_managers=tuple(each.manager for each in shard_managers),
        shard_declared=_is_declared(data.shard, shard_managers, annotations),
        other_writer=_other_writer(metadata),
        made_from=_made_from(metadata),
        immutable=bool(secret.immutable),
        skipped=wire.go_true(annotations.get(names.SKIP_RECONCILE)),
        labels=labels,
        annotations={
            key: value for key, value in annotations.items() if key.startswith(names.PREFIX)
        },
        created_at=wire.seconds(metadata.creation_timestamp),
        false_pin=names.FALSE_PIN in annotations or names.FALSE_PIN in labels,
        retry=retry[-40:],
    )


# Whether Argo CD accepts the Secret


def _defect(data: _Data) -> str:
    """Return why the Secret describes no cluster, with the remedy, or "" if it describes one."""
    try:
        server = (data.server or b"").decode()
        (data.name or b"").decode()
    except UnicodeDecodeError:
        return "data.server or data.name is not UTF-8 text. Write it again as text."
    if not server.rstrip("/"):
        return "it has no data.server. Set the cluster's URL, or remove the Secret."
    if defect := _config_defect(data.config):
        return f"{defect}, so Argo CD ignores this cluster. Correct data.config."
    return ""


class _Tls(wire.Wire):
    insecure: bool | None = None
    server_name: str | None = None
    cert_data: str | None = None
    key_data: str | None = None
    ca_data: str | None = None


class _Exec(wire.Wire):
    command: str | None = None
    args: list[str | None] | None = None
    env: dict[str, str | None] | None = None


class _Config(wire.Wire):
    """The types that Argo CD demands of data.config. It ignores a Secret that breaks them."""

    username: str | None = None
    password: str | None = None
    bearer_token: str | None = None
    tls_client_config: _Tls | None = None
    aws_auth_config: dict[str, Any] | None = None
    exec_provider_config: _Exec | None = None
    disable_compression: bool | None = None
    proxy_url: str | None = None


_decode_config = msgspec.json.Decoder(_Config | None).decode


def _config_defect(config: bytes | None) -> str:
    """Return why Argo CD cannot parse data.config, or "" if it can.

    No parser's message is passed on, since it might quote a credential.
    """
    try:
        parsed = _decode_config(config.decode(errors="replace")) if config else None
    except msgspec.ValidationError:
        return "data.config has a value of the wrong type"
    except (msgspec.DecodeError, RecursionError):
        return "data.config is not valid JSON"
    tls = (parsed and parsed.tls_client_config) or _Tls()
    try:
        for encoded in filter(None, (tls.cert_data, tls.key_data, tls.ca_data)):
            base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        return "data.config has a certificate or key that is not base64"
    return ""


# Who wrote data.shard

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class _AppliedData(wire.Wire):
    shard: bytes | None = None


class _AppliedStringData(wire.Wire):
    shard: str | None = None


class _AppliedManifest(wire.Wire):
    data: _AppliedData | None = None
    string_data: _AppliedStringData | None = None


def _owns_shard(manager: wire.FieldManager) -> bool:
    fields = manager.fields_v1
    return "f:shard" in (fields.data or ()) or "f:shard" in (fields.string_data or ())


def _is_declared(
    shard: bytes | None, shard_managers: list[wire.FieldManager], annotations: dict[str, str]
) -> bool:
    """Return whether a manifest has the key `shard`, so that its tool will keep writing it."""
    if any(each.operation == "Apply" for each in shard_managers):
        return True
    # A client-side apply of the value that is already there leaves no field manager.
    return shard is not None and shard == _last_applied_shard(annotations)


def _last_applied_shard(annotations: dict[str, str]) -> bytes | None:
    """Return the shard in the manifest of the last client-side `kubectl apply`, if it had one."""
    text = annotations.get(_LAST_APPLIED, "")
    if '"shard"' not in text:
        return None
    try:
        applied = msgspec.json.decode(text, type=_AppliedManifest)
    except (msgspec.DecodeError, RecursionError):
        return None
    if applied.string_data and applied.string_data.shard:
        return applied.string_data.shard.encode()
    return applied.data.shard if applied.data else None


def _other_writer(metadata: _SecretMetadata) -> str:
    """Return the tool that is likeliest to have changed or removed Ballast's shard.

    Removing a key leaves no trace. So unless another manager owns the shard, this is the last one
    to have written any key of `data`.
    """
    others = [
        each
        for each in metadata.managed_fields or ()
        if each.manager != names.FIELD_MANAGER
        and (each.fields_v1.data or each.fields_v1.string_data)
    ]
    latest = max(
        others, key=lambda each: (_owns_shard(each), wire.seconds(each.time)), default=None
    )
    name = latest.manager if latest else ""
    if metadata.owner_references:
        name = f"{name} (for a {metadata.owner_references[0].kind})".lstrip()
    return name


def _made_from(metadata: _SecretMetadata) -> Ref | None:
    """Return the resource that the Secret is generated from, such as an ExternalSecret.

    Return None if Sealed Secrets is told to patch it, since that keeps the keys of others.
    """
    if (
        not metadata.owner_references
        or (metadata.annotations or {}).get(names.SEALED_PATCH) == "true"
    ):
        return None
    owner = metadata.owner_references[0]
    return Ref(owner.kind, owner.name)
