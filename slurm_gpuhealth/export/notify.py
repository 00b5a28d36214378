"""The senders of notifications. Their errors name no URL or header, as those are often the secret."""

from __future__ import annotations

import base64
import http.client
import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from slurm_gpuhealth import process
from slurm_gpuhealth.config.settings import Notify
from slurm_gpuhealth.errors import ExportError, ProgramError
from slurm_gpuhealth.export import answers, time_limit
from slurm_gpuhealth.export.secrets import lines_of
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.gpus import Place
from slurm_gpuhealth.model.text import one_line

Message = dict[str, Any]

PACES = {"notify.slack": 1.0}  # Slack takes one message a second
_TIME = 10
_COMMAND_TIME = 30
_SLACK_TEXT = 2900
_TITLES = {
    "drain": "is drained",
    "hold": "is held",
    "resume": "is back in service",
    "needs-person": "needs a person",
    "fleet-limit": "has a fault, but was not drained because of fleet.max_drains",
    "common-cause": "reports that nodes have failed together",
    "provoking-job": "reports a job that provokes faults",
    "digest": "reports",
}


def _target(setting: str) -> tuple[str, dict[str, str]]:
    """Return the URL and the headers. The setting is a URL, or the path of a file with a URL and then headers."""
    url, *lines = (lines_of(setting) or [""]) if setting.startswith("/") else [setting]
    headers = [re.fullmatch(r"([\w-]+): *([ -~]+)", line) for line in lines]
    if not re.fullmatch(r"https?://[!-~]+", url) or not all(headers):
        raise ExportError('the file must have a URL, and after that only headers such as "Authorization: Bearer TOKEN"')
    return url, {header[1]: header[2] for header in headers if header}


def _request(setting: str, message_id: str, body: object) -> None:
    """POST the body as JSON. No proxy is used.

    Redirects are not followed, because they would hand the headers to another host.
    """
    url, headers = _target(setting)
    try:
        parts = urlsplit(url)
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers.setdefault("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with closing(kind(parts.netloc.rpartition("@")[2], timeout=_TIME)) as connection:
            path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            usual = {"Content-Type": "application/json", "Idempotency-Key": message_id, "User-Agent": "gpuhc"}
            connection.request("POST", path, json.dumps(body).encode(), usual | headers)
            with connection.getresponse() as answer:
                status, retry_after = answer.status, answer.getheader("Retry-After", "")
    except OSError as error:
        raise answers.connection_error(error) from None
    except (ValueError, http.client.InvalidURL):
        raise ExportError("the URL is not valid") from None
    except http.client.HTTPException:
        raise ExportError("the receiver's answer is not HTTP") from None
    answers.check_status(status, retry_after, is_final=status in (400, 413, 422))


def _post(setting: str, message_id: str, body: object) -> None:
    time_limit.within(_TIME, lambda: _request(setting, message_id, body))


def text_of(message: Message) -> str:
    summary = message["summary"].removeprefix("gpuhc: ").removeprefix("needs a person: ")
    lines = [f"{message['node']} {_TITLES[message['type']]}: {summary}"]
    if message["type"] == "common-cause":
        lines.append(
            "Run gpuhc status to see all nodes with this cause. The fleet limit may have kept some in service."
        )
    if place := message.get("place"):
        lines.append(f"It is in {Place.from_json(place).label}.")
    if jobs := message.get("jobs"):
        lines.append("Jobs on it: " + ", ".join(f"{job['id']} ({job['user']})" for job in jobs))
    lines += dict.fromkeys(f"- {event['summary']}" for event in message.get("events", ()))
    return "\n".join(one_line(line, 500) for line in lines)


def for_slack(message: Message) -> Message:
    """Return the message as a Slack payload.

    Slack reads links and mentions in `text` unless &, < and > are escaped. It reads none in a plain_text block.
    """
    text = text_of(message)[:_SLACK_TEXT]
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    return {"text": escaped, "mrkdwn": False, "blocks": [{**block, "block_id": message["id"]}]}


def _run(command: Sequence[str], message: Message) -> None:
    told = {"ID": message["id"], "TYPE": message["type"], "NODE": message["node"], "TEXT": text_of(message)}
    # One variable holds at most 128 KB, so a digest goes without its findings.
    brief = {"events": [{**event, "finding": None} for event in message["events"]]} if "events" in message else {}
    env = process.clean_env(**{f"GPUHC_{key}": value for key, value in told.items()})
    env["GPUHC_EVENT"] = json.dumps(message | brief)
    try:
        program = process.find_program(command[0], command[0] if "/" in command[0] else None)
        code = process.run([program, *command[1:]], Deadline.after(_COMMAND_TIME), env).code
    except ProgramError as error:
        raise ExportError(str(error)) from None
    if code != 0:
        ending = f"did not finish in {_COMMAND_TIME} s" if code is None else f"exited with {code}"
        raise ExportError(f"the command {ending}")


def senders(settings: Notify) -> dict[str, Callable[[Message], None]]:
    """Return a function for each configured receiver, keyed by its config key."""
    found: dict[str, Callable[[Message], None]] = {}
    if webhook := settings.webhook:
        found["notify.webhook"] = lambda message: _post(webhook, message["id"], {**message, "text": text_of(message)})
    if slack := settings.slack:
        found["notify.slack"] = lambda message: _post(slack, message["id"], for_slack(message))
    if settings.command:
        found["notify.command"] = partial(_run, settings.command)
    return found
