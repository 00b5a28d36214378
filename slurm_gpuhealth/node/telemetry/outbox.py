"""Send the store's events to the receivers. A receiver's position advances only once it has answered for an event.

So a message can arrive twice, and then has the same id both times.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from slurm_gpuhealth.errors import Rejected
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.text import counted
from slurm_gpuhealth.node.health import places
from slurm_gpuhealth.node.runtime import cause_search, memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry.receiver import Receiver
from slurm_gpuhealth.policy import notices

Message = dict[str, Any]

MAX_AGE = 7 * 86400  # older events are no longer sent
_LOOK_BACK = 3600  # how far back a new receiver starts
_BATCH = 100  # few enough for the 1 MB that proxies often allow a request
_DIGEST_SIZE = 50


def _id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _waiting(receiver: Receiver, after: int) -> Iterator[tuple[int, list[tuple[int, Event]]]]:
    """Yield the events after number `after` in batches, each with its last event number. Old events are left out."""
    oldest = max(receiver.position["began"] - _LOOK_BACK, time.time() - MAX_AGE)
    while batch := receiver.node.store.events_after(after, _BATCH):
        yield (after := batch[-1][0]), [(number, event) for number, event in batch if event.time >= oldest]


def _message(node: Node, event: Event) -> Message:
    """Return the event as a message. The id is a hash, since an event's number changes when a snapshot is restored."""
    return {"id": _id(node.name, event.time, event.kind, event.summary), "node": node.name, **event.to_json()}


def _place(node: Node) -> Message:
    tray = places.of_the_tray(places.known(node))
    return {"place": tray._asdict()} if tray else {}


def _log_dropped(receiver: Receiver, error: Rejected, what: str) -> None:
    receiver.node.log.write("warning", f"{receiver.name}: {error}; {what} is dropped")


def send_all(receiver: Receiver, send: Callable[[Sequence[Message]], None]) -> None:
    """Send every event, in batches. OTLP forbids sending a batch again once it has been refused."""
    for reached, batch in _waiting(receiver, receiver.position["number"]):
        try:
            if batch:
                receiver.send(partial(send, [_message(receiver.node, event) for _, event in batch]))
        except Rejected as error:
            _log_dropped(receiver, error, f"the refused part of a batch of {counted(len(batch), 'event')}")
        receiver.move(number=reached)


def _context(node: Node) -> list[Event]:
    return [event for _, event in node.store.events_since(time.time() - MAX_AGE, notices.CONTEXT)]


def _notice(node: Node, event: Event, out: bool) -> tuple[Message | None, bool]:
    """Return the event's notification, if it has one, and whether the receiver then knows that the node is out."""
    kind, then_out = notices.kind_of(event, out)
    if kind in ("drain", "fleet-limit"):
        # If other nodes failed too, one notice of the common cause replaces this one.
        cause_search.wait(node, memos.CAUSES_SETTLED)
        kind = None if notices.is_part_of_a_cause(event, _context(node)) else kind
    return ({"schema": 1, "type": kind, **_message(node, event), **_place(node)}, then_out) if kind else (None, out)


def notify(receiver: Receiver, send: Callable[[Message], None]) -> None:
    """Send each critical event in order, and then the digest if it is due.

    A refusal may be the fault of the message or of the receiver. So a refused message is kept, and is dropped only
    when the receiver accepts a later one.
    """
    refusals: list[Rejected] = []

    def accepted(number: int, out: bool) -> None:
        while refusals:
            _log_dropped(receiver, refusals.pop(0), "it has since accepted a later message, so the refused message")
        receiver.move(number=number, out=out)

    reached, out = receiver.position["number"], receiver.position["out"]
    for reached, batch in _waiting(receiver, receiver.position["number"]):
        for number, event in batch:
            message, out = _notice(receiver.node, event, out)
            try:
                if message:
                    receiver.send(partial(send, message))
                    accepted(number, out)
            except Rejected as error:
                refusals.append(error)
        if not refusals:
            receiver.move(number=reached)
    if _digest(receiver, reached, send):
        accepted(reached, out)


def _digest(receiver: Receiver, reached: int, send: Callable[[Message], None]) -> bool:
    """Send the digest of the events up to number `reached` if it is due, and return whether one was accepted.

    A digest has only warnings, so one that is refused is dropped at once.
    """
    # The digest's end is stored before sending, so that a retry sends the same digest with the same id.
    node, end, is_accepted = receiver.node, receiver.position.get("digest_end") or reached, False
    waiting = [
        (number, event)
        for _, batch in _waiting(receiver, receiver.position["digested"])
        for number, event in batch
        if number <= end and event.kind in notices.DIGESTED
    ]
    if waiting and 0 <= time.time() - waiting[0][1].time < node.config.notify.digest_every:
        return False
    context = _context(node) if waiting else []
    waiting = [one for one in waiting if not (one[1].finding and notices.is_part_of_a_cause(one[1], context))]
    if waiting:
        receiver.move(digest_end=end)
        events = [_message(node, event) for _, event in waiting[-_DIGEST_SIZE:]]
        summary = counted(len(waiting), "warning")
        about = {"id": _id(events[-1]["id"]), "node": node.name, "time": events[-1]["time"], "summary": summary}
        about |= _place(node)
        try:
            receiver.send(partial(send, {"schema": 1, "type": "digest", **about, "events": events}))
            is_accepted = True
        except Rejected as error:
            _log_dropped(receiver, error, "the digest of warnings")
    receiver.move(digested=end, digest_end=None)
    return is_accepted
