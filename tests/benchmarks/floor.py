"""Sends Ballast's requests for Applications over the same TLS, and throws the answers away.

`socket` blocks in the standard library's http.client. `aiohttp` reads exactly as Ballast does,
letting bytes gather between wake-ups. Neither decodes any JSON. They
inflate each page, which the API server gzips, to find the continue token at its end.
"""

import asyncio
import http.client
import json
import re
import signal
import ssl
import sys
import time
import zlib
from pathlib import Path
from urllib.parse import urlencode

import aiohttp

from ballast.discovery.inventory import APPLICATION
from ballast.kube.api import JSON, chunks
from ballast.kube.reflector import EVENT_PAUSE_SECONDS, PAGE_PAUSE_SECONDS, PAGE_SIZE, Source

TAIL_BYTES = 1000


class Errand:
    """What to ask for next, and what little must be read to know that."""

    def __init__(self, kubeconfig):
        config = json.loads(Path(kubeconfig).read_text())
        cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        self.server = cluster["server"]
        self.tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self.source = Source(APPLICATION, config["contexts"][0]["context"]["namespace"])
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Accept": JSON,
            "Accept-Encoding": "gzip, deflate",
        }
        self.query = {"limit": PAGE_SIZE}
        self.tail, self.size = b"", 0

    @property
    def target(self):
        return f"{self.source.path}?{urlencode(self.query)}"

    def discard(self, chunk):
        self.size += len(chunk)
        self.tail = self.tail[-TAIL_BYTES:] + chunk[-TAIL_BYTES:]

    def finish(self, *_):
        print(f"watched {self.size}")
        sys.exit()

    def turn_page(self):
        fields = dict(re.findall(r'"(continue|resourceVersion)":"([^"]*)"', self.tail.decode()))
        if fields["continue"]:
            self.query["continue"] = fields["continue"]
        else:
            version = fields["resourceVersion"]
            self.query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 600}
            print(f"listed {self.size}", flush=True)
            self.size = 0
            signal.signal(signal.SIGTERM, self.finish)


def by_socket(errand):
    host = errand.server.removeprefix("https://")
    connection = http.client.HTTPSConnection(host, context=errand.tls)
    while True:
        connection.request("GET", errand.target, headers=errand.headers)
        response = connection.getresponse()
        zipped = response.getheader("Content-Encoding") == "gzip"
        inflate = zlib.decompressobj(wbits=31).decompress if zipped else bytes
        while chunk := response.read1(1 << 20):
            errand.discard(inflate(chunk))
        errand.turn_page()


async def by_aiohttp(errand):
    async with aiohttp.ClientSession(
        errand.server, headers=errand.headers, read_bufsize=2**21
    ) as session:
        while True:
            async with session.get(errand.target, ssl=errand.tls) as response:
                pause = EVENT_PAUSE_SECONDS if "watch" in errand.query else PAGE_PAUSE_SECONDS
                async for chunk in chunks(response, pause):
                    errand.discard(chunk)
            errand.turn_page()


if __name__ == "__main__":
    print("imported", time.process_time(), flush=True)
    way, kubeconfig = sys.argv[1:]
    if way == "socket":
        by_socket(Errand(kubeconfig))
    else:
        asyncio.run(by_aiohttp(Errand(kubeconfig)))
