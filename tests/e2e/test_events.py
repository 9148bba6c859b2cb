"""Lifecycle events and webhooks."""

import base64
import hashlib
import signal

import pytest
from harness import wait_until
from projects import project
from sites import API
from world import HOST, PRIVATE

pytestmark = pytest.mark.vmm_neutral
KINDS = ["created", "updated", "paused", "resumed", "checkpointed", "killed"]
TYPES = [f"sandbox.lifecycle.{kind}" for kind in KINDS]


@pytest.fixture
def team(server, tools):
    with project(server, tools) as team:
        yield team
        for webhook in team.api("GET", "/events/webhooks").json:
            assert team.api("DELETE", f"/events/webhooks/{webhook['id']}").status == 200


def add_webhook(team, url=f"https://{API}/hook", events=TYPES):
    return team.api(
        "POST", "/events/webhooks", {"name": "n", "url": url, "events": events, "signatureSecret": "sesame"}
    )


def test_each_change_is_listed_and_sent_with_a_signature(server, team, sites):
    webhook = add_webhook(team).json
    sandbox = team.create(metadata={"job": "a"})
    sandbox.set_timeout(1800)
    sandbox.pause()
    sandbox.connect(timeout=1000)
    sandbox.create_snapshot()
    sandbox.kill()
    route = f"/events/sandboxes/{sandbox.sandbox_id}"
    listed = team.api("GET", f"{route}?orderAsc=true").json
    assert [event["type"] for event in listed] == TYPES
    assert (
        len({event["sandboxExecutionId"] for event in listed}) == 2
        and "set_timeout" in listed[1]["eventData"]
    )
    last = listed[-1]["eventData"]
    assert (last["sandbox_metadata"], last["kill_reason"], last["execution"]["vcpu_count"]) == (
        {"job": "a"},
        "request",
        1,
    )
    assert team.api("GET", f"/events/sandboxes?types={TYPES[0]}&types={TYPES[2]}&offset=1").json == listed[:1]
    assert (
        server.api("GET", route).json == []
        and server.api("GET", f"/events/webhooks/{webhook['id']}").status == 404
    )

    wait_until(lambda: len(sites.requests) >= len(TYPES))
    assert {(it["id"], it["sandbox_id"]) for it in sites.posted()} == {
        (it["id"], it["sandboxId"]) for it in listed
    }
    for _, headers, body in sites.requests:
        signature = base64.b64encode(hashlib.sha256(b"sesame" + body).digest()).decode().rstrip("=")
        assert (headers["e2b-signature"], headers["e2b-webhook-id"]) == (signature, webhook["id"])

    changed = team.api("PATCH", f"/events/webhooks/{webhook['id']}", {"events": TYPES[-1:]}).json
    assert changed == webhook | {"events": TYPES[-1:]} and "sesame" not in str(changed)
    sites.requests.clear()
    team.create().kill()
    assert [event["type"] for event in wait_until(sites.posted)] == TYPES[-1:]


@pytest.mark.long
def test_an_event_is_sent_until_it_is_taken_even_across_a_crash(server, team, sites):
    route = f"/events/webhooks/{add_webhook(team, events=TYPES[:1]).json['id']}"
    sites.statuses.append(500)
    team.create()
    wait_until(lambda: team.api("GET", f"{route}/stats").json["failed"])
    server.stop(signal.SIGKILL)
    server.start()
    wait_until(lambda: team.api("GET", f"{route}/deliveries?deliveryStatus=success").json["data"])
    [group] = team.api("GET", f"{route}/deliveries").json["data"]
    assert [attempt["responseHttpStatusCode"] for attempt in group["attempts"]] == [500, 200]
    assert [event["id"] for event in sites.posted()] == [group["eventId"]] * 2
    assert sites.header("e2b-delivery-id") == [attempt["id"] for attempt in group["attempts"]]


@pytest.mark.one_node
def test_a_webhook_reaches_only_what_a_guest_could(team, world):
    for host in PRIVATE, HOST, "127.0.0.1", "2130706433", "[::1]", "rebound.wild.test":
        refusal = add_webhook(team, f"http://{host}:7000/")
        assert refusal.status == 400, host
    route = f"/events/webhooks/{add_webhook(team, 'http://later.test:7000/').json['id']}"
    world.greeter.forget()
    with world.naming({"later.test": PRIVATE}):
        team.create()
        [group] = wait_until(lambda: team.api("GET", f"{route}/deliveries").json["data"])
    assert "--open-range" in group["attempts"][0]["errorMessage"] and world.greeter.clients.empty()
