"""Keeps a cache of widgets with the official client, and prints it whenever it changes.

Usage: watch.py GROUP, with KUBECONFIG set. ../README.md has the output's format.
"""

import json
import sys
import time
from typing import Any

from kubernetes import client, config, watch
from urllib3.exceptions import HTTPError

PAUSE_SECONDS = 0.5
GONE = 410


def entry(widget: dict[str, Any]) -> tuple[str, str]:
    metadata = widget["metadata"]
    key = f"{metadata['namespace']}/{metadata['name']}"
    return key, metadata.get("labels", {}).get("colour", "")


class Informer:
    def __init__(self, group: str) -> None:
        self.read = client.CustomObjectsApi().list_cluster_custom_object
        self.resource = (group, "v1", "widgets")
        self.cache: dict[str, str] = {}
        self.lists = 0
        self.version: str | None = None

    def report(self) -> None:
        report = {"cache": self.cache, "lists": self.lists, "watchLists": 0}
        print(json.dumps(report), flush=True)

    def follow(self) -> None:
        if self.version is None:
            listed: Any = self.read(*self.resource)
            self.cache = dict(entry(widget) for widget in listed["items"])
            self.version = listed["metadata"]["resourceVersion"]
            self.lists += 1
            self.report()
        for event in watch.Watch().stream(self.read, *self.resource, resource_version=self.version):
            widget = event["raw_object"]
            key, colour = entry(widget)
            if event["type"] == "DELETED":
                self.cache.pop(key, None)
            else:
                self.cache[key] = colour
            self.version = widget["metadata"]["resourceVersion"]
            self.report()


def main(group: str) -> None:
    config.load_kube_config()
    informer = Informer(group)
    while True:
        try:
            informer.follow()
        except (client.ApiException, HTTPError) as error:
            print(error, file=sys.stderr)
            if isinstance(error, client.ApiException) and error.status == GONE:
                informer.version = None
            time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
