"""Waiting until the API server has really forgotten a version."""

from ballast.demo.api import RequestFailed
from tests.support.waiting import eventually


def _until_gone(plane, path, query):
    def gone():
        try:
            plane.api.get(path, limit=1, **query)
        except RequestFailed as error:
            return error.status == 410
        return False

    eventually(gone, seconds=60, interval=0.25)


def outlive_token(plane, request):
    """Return once the continue token of a proxied list request has expired."""
    _until_gone(plane, request.path, {"continue": request.query["continue"]})


def outlive_version(plane, path, written):
    """Return once the collection can no longer be read as it was before `written` was."""
    version = int(written["metadata"]["resourceVersion"]) - 1
    _until_gone(plane, path, {"resourceVersion": version, "resourceVersionMatch": "Exact"})
