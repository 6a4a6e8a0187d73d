"""Several clients' messages in one Flower message. A record that they share travels once."""

import json
from collections.abc import Sequence
from typing import Any

from flwr.app import Message, RecordDict

from fedcond_app.hosting.parcels import Briefing, Parcel, failure, text_of, text_record


def pack_parcels(parcels: Sequence[Parcel]) -> RecordDict:
    briefings = {id(parcel.briefing): parcel.briefing for parcel in parcels}
    places = {key: place for place, key in enumerate(briefings)}
    content, entries = _pack([parcel.message for parcel in parcels])
    for entry, parcel in zip(entries, parcels, strict=True):
        kind = parcel.message.metadata.message_type
        entry |= {"client": parcel.client, "type": kind, "briefing": places[id(parcel.briefing)]}
    listed = [briefing.model_dump() for briefing in briefings.values()]
    content.update(text_record(manifest=json.dumps({"entries": entries, "briefings": listed})))
    return content


def unpack_parcels(content: RecordDict) -> list[Parcel]:
    manifest = json.loads(text_of(content, "manifest"))
    briefings = [Briefing.model_validate(briefing) for briefing in manifest["briefings"]]
    return [
        Parcel(Message(_content(e, content), e["client"], e["type"]), briefings[e["briefing"]])
        for e in manifest["entries"]
    ]


def pack_replies(replies: Sequence[Message]) -> RecordDict:
    content, entries = _pack(replies)
    content.update(text_record(manifest=json.dumps(entries)))
    return content


def unpack_replies(content: RecordDict, parcels: Sequence[Parcel]) -> list[Message]:
    """Match replies to parcels by position, so that a node can answer only for its own clients."""
    try:
        return [
            failure(parcel.message, str(entry["error"]))
            if "error" in entry
            else Message(_content(entry, content), reply_to=parcel.message)
            for entry, parcel in zip(json.loads(text_of(content, "manifest")), parcels, strict=True)
        ]
    except (KeyError, ValueError, TypeError, AttributeError):
        return [failure(parcel.message, "its reply is malformed") for parcel in parcels]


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
