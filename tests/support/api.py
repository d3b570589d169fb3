"""The demo's API client, with the requests that only tests make."""

import json

from ballast.demo import api as demo
from ballast.demo.api import RequestFailed, path_of


class Client(demo.Client):
    def find(self, path):
        """Return the object at `path`, or None if there is none."""
        try:
            return self.get(path)
        except RequestFailed as error:
            if error.status != 404:
                raise
            return None

    def replace(self, path, body, **query):
        """Overwrite the whole object at `path`, and return it as stored."""
        return json.loads(self.request("PUT", path, body, **query))


class Namespace:
    """A Client's methods for one namespace, by plural and name: `get("pods", "web-0")`."""

    def __init__(self, api, namespace):
        self.api = api
        self.namespace = namespace

    def path(self, plural, name=""):
        return path_of(plural, name, self.namespace)

    def get(self, plural, name):
        return self.api.get(self.path(plural, name))

    def items(self, plural, **query):
        return self.api.items(self.path(plural), **query)

    def create(self, plural, body, **query):
        return self.api.create(self.path(plural), body, **query)

    def patch(self, plural, name, body, **query):
        return self.api.patch(self.path(plural, name), body, **query)

    def delete(self, plural, name="", **query):
        """Delete the named object if it exists or, without a name, all objects of the kind."""
        self.api.delete(self.path(plural, name), **query)

    def find(self, plural, name):
        """Return the named object, or None if there is none."""
        return self.api.find(self.path(plural, name))

    def upsert(self, plural, body):
        """Create the object, or merge `body` into the one that is there."""
        name = body["metadata"]["name"]
        if self.find(plural, name):
            return self.patch(plural, name, body)
        return self.create(plural, body)
