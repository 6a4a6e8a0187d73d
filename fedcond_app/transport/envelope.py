"""Several clients' messages in one Flower message. A record that they share travels once."""

import json
from collections.abc import Sequence
from typing import Any

from flwr.app import Message, RecordDict

from fedcond_app.transport.messages import (
    ClientMessage,
    RoundContext,
    failure,
    text_of,
    text_record,
)


def pack_messages(messages: Sequence[ClientMessage]) -> RecordDict:
    contexts = {id(sent.context): sent.context for sent in messages}
    places = {key: place for place, key in enumerate(contexts)}
    content, entries = _pack([sent.message for sent in messages])
    for entry, sent in zip(entries, messages, strict=True):
        kind = sent.message.metadata.message_type
        entry |= {"client": sent.client, "type": kind, "context": places[id(sent.context)]}
        entry |= {} if sent.cohort is None else {"cohort": sent.cohort}
    listed = [context.model_dump() for context in contexts.values()]
    content.update(text_record(manifest=json.dumps({"entries": entries, "contexts": listed})))
    return content


def unpack_messages(content: RecordDict) -> list[ClientMessage]:
    manifest = json.loads(text_of(content, "manifest"))
    contexts = [RoundContext.model_validate(context) for context in manifest["contexts"]]
    return [
        ClientMessage(
            Message(_content(e, content), e["client"], e["type"]),
            contexts[e["context"]],
            e.get("cohort"),
        )
        for e in manifest["entries"]
    ]


def pack_replies(replies: Sequence[Message]) -> RecordDict:
    content, entries = _pack(replies)
    content.update(text_record(manifest=json.dumps(entries)))
    return content


def unpack_replies(content: RecordDict, messages: Sequence[ClientMessage]) -> list[Message]:
    """Match replies to messages by position, so that a node can answer only for its own clients."""
    try:
        return [
            failure(sent.message, str(entry["error"]))
            if "error" in entry
            else Message(_content(entry, content), reply_to=sent.message)
            for entry, sent in zip(json.loads(text_of(content, "manifest")), messages, strict=True)
        ]
    except (KeyError, ValueError, TypeError, AttributeError):
        return [failure(sent.message, "its reply is malformed") for sent in messages]


def _pack(messages: Sequence[Message]) -> tuple[RecordDict, list[dict[str, Any]]]:
    content, keys = RecordDict(), dict[int, str]()
    entries: list[dict[str, Any]] = []
    for message in messages:
        if message.has_error():
            entries.append({"error": message.error.reason})
            continue
        for record in message.content.values():
            content[keys.setdefault(id(record), str(len(keys)))] = record
        entries.append({"records": {n: keys[id(record)] for n, record in message.content.items()}})
    return content, entries


def _content(entry: dict[str, Any], content: RecordDict) -> RecordDict:
    return RecordDict({name: content[key] for name, key in entry["records"].items()})
