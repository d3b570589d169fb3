"""The demo's API client, with the requests that only tests make."""

import json

from ballast.demo import api as demo
from ballast.demo.api import RequestFailed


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


class Namespace(demo.Namespace):
    def find(self, plural, name):
        """Return the named object, or None if there is none."""
        return self.api.find(self.path(plural, name))

    def upsert(self, plural, body):
        """Create the object, or merge `body` into the one that is there."""
        name = body["metadata"]["name"]
        if self.find(plural, name):
            return self.patch(plural, name, body)
        return self.create(plural, body)
