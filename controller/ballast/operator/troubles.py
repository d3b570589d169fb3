"""Describes a failure of the operator's own work as a `Problem`, with a remedy."""

import traceback
from pathlib import Path

from ballast.kube.api import ApiError
from ballast.model import names
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.views.text import clipped


def of_lease(error: ApiError) -> Problem:
    """Return the problem for a failed read or write of the Lease."""
    about = Ref("Lease", names.LEASE)
    if error.code == 403:
        message = f"it is forbidden ({error}). Grant get, create and update on it."
        return Problem(Cause.FORBIDDEN, about, message)
    if error.refusal:
        message = f"it cannot be written ({error}). Check any admission policy."
        return Problem(Cause.REQUEST_REFUSED, about, message)
    return Problem(Cause.API_UNAVAILABLE, about, str(error))


def remedy(error: ApiError) -> str:
    """Return what to do about a failed write of one of Ballast's own objects."""
    if "exceeded quota" in error.status.message:
        return "Raise the ResourceQuota."
    if "`immutable` is set" in error.status.message:
        return "Recreate it without immutable: true."
    if error.code == 403:
        return "Check Ballast's RBAC and any admission policy."
    return "Check any admission policy or webhook."


def of_save(error: ApiError, lasting: bool) -> Problem:
    """Return the problem for a failed save of the state.

    `lasting` says that saves have kept failing while other requests work, which no outage explains.
    """
    about = Ref("ConfigMap", names.STATE_CONFIGMAP)
    cause = f"it cannot be saved ({error})."
    if error.transient and not lasting:
        return Problem(Cause.API_UNAVAILABLE, about, str(error))
    if error.code == 413 or (error.code == 422 and "Too long" in error.status.message):
        advice = "A ConfigMap holds 1 MiB: use fewer clusters, or shorter server URLs."
        return Problem(Cause.STATE_TOO_LARGE, about, f"{cause} {advice}")
    reason = Cause.FORBIDDEN if error.code == 403 else Cause.REQUEST_REFUSED
    return Problem(reason, about, f"{cause} {remedy(error)}")


def of_bug(error: Exception, namespace: str, effect: str) -> Problem:
    """Return the problem for an unexpected exception. `effect` says what follows from it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    message = (
        f"Ballast failed with {type(error).__name__} at {where} ({clipped(str(error), 200)}), and "
        f"{effect} until that passes. Undo the last change, and report this with the "
        "traceback in the log."
    )
    return Problem(Cause.INTERNAL_ERROR, Ref("Namespace", namespace), message)
