"""The routes, status fields and metrics of a live swarm are still there, with their types and labels."""

import json
import re

import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import releases
from tests.releases.sides import lines_of
from tests.support import start, together, wait_until

# Only a round of 0.2 s or more gives these a value.
BY_CHANCE = ("measured_mbps", "averager_peer_link_bytes_per_second")
JSON_TYPES = {
    bool: ["boolean"],
    int: ["integer", "number"],
    float: ["number"],
    str: ["string"],
    list: ["list"],
    dict: ["object"],
}


def fields(value, path="status"):
    yield f"{path} exists"
    if value is not None and not path.endswith(BY_CHANCE):
        yield from (f"{path}: {kind}" for kind in JSON_TYPES[type(value)])
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


def metrics(page):
    for family in text_string_to_metric_families(page):
        yield f"{family.name} is a {family.type}"
        if family.name not in BY_CHANCE:
            yield from (f"{sample.name}{{{', '.join(sorted(sample.labels))}}}" for sample in family.samples)


def is_eventful(status):
    return (
        status["failures"]
        and any(peer["unreachable_reason"] for peer in status["peers"])
        and any(line["waiting"] and line["step"] and line["rounds"] for line in lines_of(status))
    )


def facts_of_a_live_swarm(side, routes, dead_address):
    """One in which as many fields as possible have a value."""
    # Trainers report their totals five times in each silence limit.
    server = side.server("--http", "127.0.0.1:0", "--bandwidth", "100", "--silence", "10")
    holder = side.trainer(peer=server.address, compression="fp16")
    volunteer = side.trainer(join=server.address, secret=side.invite("ada"), advertise=dead_address)
    for trainer in holder, volunteer:
        trainer.build("SwarmOptimizer")
    together(lambda: holder.train_until(1), lambda: volunteer.train_until(1))
    side.trainer("lost", worker=(doomed := side.own_worker()), join=server.address)
    doomed.kill()
    waiting = start(holder.average, [torch.ones(1)], key="loss")

    def sampled():
        status = json.loads(server.fetch("/status.json")[1])
        return is_eventful(status) and list(status["runs"]) == ["default"] and status

    statuses = {
        "/status.json": wait_until(sampled, "the server has sampled all that"),
        "status()": holder.status(),
        "status --json": side.status(server.address),
    }
    pages = {route: server.fetch(route) for route in routes}
    volunteer.average([torch.ones(1)], key="loss")
    waiting.result()
    return {
        *(f"{source} {fact}" for source, status in statuses.items() for fact in fields(status)),
        *(f"{source} has version {status['version']}" for source, status in statuses.items()),
        *(f"{route} serves {content_type}" for route, (content_type, _) in pages.items()),
        *metrics(pages["/metrics"][1]),
    }


def test_no_route_field_or_metric_has_changed_or_gone(old, new, dead_address):
    page = releases.read(old.code.name, "docs/monitoring.md")
    routes = re.findall(r"^\| `(/\S*)` \|", page, re.MULTILINE)
    before, now = together(
        lambda: facts_of_a_live_swarm(old, routes, dead_address),
        lambda: facts_of_a_live_swarm(new, routes, dead_address),
    )
    assert sorted(before - now) == []

    # So that the swarm is known to have shown all that the release documents.
    documented = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    shown = {word for fact in before if not fact.endswith(" exists") for word in re.findall(r"\w+", fact)}
    assert documented - shown - set(BY_CHANCE) == set()
