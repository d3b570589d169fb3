"""Cluster Secrets. This is the only place that sees their credentials, and it keeps none."""

import base64
from typing import Any

import msgspec
from msgspec import field

from ballast.discovery.wire import (
    Identity,
    Metadata,
    Wire,
    cluster_name,
    go_integer,
    go_true,
    seconds,
    server_url,
)
from ballast.model.names import (
    FALSE_PIN,
    FIELD_MANAGER,
    PREFIX,
    RETRY,
    SEALED_PATCH,
    SKIP_RECONCILE,
)
from ballast.model.objects import ClusterSecret, Ref

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class _ManagedData(Wire):
    keys: dict[str, Any] | None = field(default=None, name="f:data")
    # Only a server-side apply leaves this. The API server stores those keys under data.
    typed_keys: dict[str, Any] | None = field(default=None, name="f:stringData")


class _Manager(Wire):
    manager: str = ""
    operation: str = ""
    time: str | None = None
    fields_v1: _ManagedData = field(default_factory=_ManagedData)


class _Metadata(Metadata):
    annotations: dict[str, str] | None = None
    managed_fields: list[_Manager] | None = None


class _Data(Wire):
    server: bytes | None = None
    name: bytes | None = None
    shard: bytes | None = None
    config: bytes | None = None


class _Secret(Wire):
    metadata: _Metadata
    data: _Data | None = None
    immutable: bool | None = None


class _Typed(Wire):
    shard: str | None = None


class _Encoded(Wire):
    shard: bytes | None = None


class _Applied(Wire):
    data: _Encoded | None = None
    string_data: _Typed | None = None


class _Tls(Wire):
    insecure: bool | None = None
    server_name: str | None = None
    cert_data: str | None = None
    key_data: str | None = None
    ca_data: str | None = None


class _Exec(Wire):
    command: str | None = None
    args: list[str | None] | None = None
    env: dict[str, str | None] | None = None


class _Config(Wire):
    """The types that Argo CD demands. A Secret that breaks them is no cluster to it."""

    username: str | None = None
    password: str | None = None
    bearer_token: str | None = None
    tls_client_config: _Tls | None = None
    aws_auth_config: dict[str, Any] | None = None
    exec_provider_config: _Exec | None = None
    disable_compression: bool | None = None
    proxy_url: str | None = None


_decode = msgspec.json.Decoder(_Secret).decode
_decode_config = msgspec.json.Decoder(_Config | None).decode


def _config_defect(config: bytes | None) -> str:
    # No parser's message is passed on, in case it quotes the input.
    try:
        parsed = _decode_config(config.decode(errors="replace")) if config else None
    except msgspec.ValidationError:
        return "data.config has a value of the wrong type"
    except (msgspec.DecodeError, RecursionError):
        return "data.config is not valid JSON"
    tls = parsed.tls_client_config if parsed else None
    try:
        for encoded in (tls.cert_data, tls.key_data, tls.ca_data) if tls else ():
            base64.b64decode((encoded or "").replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        return "data.config has a certificate or key that is not base64"
    return ""


def _owns_shard(manager: _Manager) -> bool:
    fields = manager.fields_v1
    return "f:shard" in (fields.keys or ()) or "f:shard" in (fields.typed_keys or ())


def _last_applied_shard(annotations: dict[str, str]) -> bytes | None:
    """A client-side apply of the value that is there already leaves no field manager."""
    if '"shard"' not in (text := annotations.get(LAST_APPLIED, "")):
        return None
    try:
        applied = msgspec.json.decode(text, type=_Applied)
    except (msgspec.DecodeError, RecursionError):
        return None
    typed = applied.string_data and applied.string_data.shard
    return typed.encode() if typed else applied.data.shard if applied.data else None


def _other_writer(metadata: _Metadata) -> str:
    """The likeliest one: a removal leaves no trace of its own."""
    others = [
        each
        for each in metadata.managed_fields or ()
        if each.manager != FIELD_MANAGER and (each.fields_v1.keys or each.fields_v1.typed_keys)
    ]
    latest = max(others, key=lambda each: (_owns_shard(each), each.time or ""), default=None)
    name = latest.manager if latest else ""
    if metadata.owner_references:
        name = f"{name} (for a {metadata.owner_references[0].kind})".lstrip()
    return name


def decode_secret(raw: bytes) -> tuple[Identity, ClusterSecret]:
    secret = _decode(raw)
    metadata, data = secret.metadata, secret.data or _Data()
    identity = Identity(metadata.name, metadata.namespace, metadata.resource_version)

    def defective(why: str) -> tuple[Identity, ClusterSecret]:
        ranked = not (data.server or b"").rstrip(b"/") and not _config_defect(data.config)
        return identity, ClusterSecret(metadata.name, metadata.uid, defect=why, ranked=ranked)

    try:
        server, name = server_url((data.server or b"").decode()), (data.name or b"").decode()
    except UnicodeDecodeError:
        return defective("data.server or data.name is not UTF-8 text. Write it again as text.")
    if not server:
        return defective("it has no data.server. Set the cluster's URL, or remove the Secret.")
    if defect := _config_defect(data.config):
        return defective(f"{defect}, so Argo CD ignores this cluster. Correct data.config.")

    shard = None if data.shard is None else data.shard.decode(errors="replace")
    annotations, labels = metadata.annotations or {}, metadata.labels or {}
    owners = list(filter(_owns_shard, metadata.managed_fields or ()))
    retry = annotations.pop(RETRY, "")
    sources = [Ref(each.kind, each.name) for each in metadata.owner_references or ()]
    return identity, ClusterSecret(
        name=metadata.name,
        uid=metadata.uid,
        server=server,
        cluster_name=cluster_name(name),
        shard_text=shard and shard[:100],
        shard=go_integer(shard),
        shard_managers=tuple(each.manager for each in owners),
        other_writer=_other_writer(metadata),
        immutable=bool(secret.immutable),
        skipped=go_true(annotations.get(SKIP_RECONCILE)),
        labels=labels,
        annotations={key: value for key, value in annotations.items() if key.startswith(PREFIX)},
        created_at=seconds(metadata.creation_timestamp),
        shard_declared=any(each.operation == "Apply" for each in owners)
        or (data.shard is not None and data.shard == _last_applied_shard(annotations)),
        false_pin=FALSE_PIN in annotations or FALSE_PIN in labels,
        retry=retry[-40:],
        made_from=sources[0] if sources and annotations.get(SEALED_PATCH) != "true" else None,
    )
