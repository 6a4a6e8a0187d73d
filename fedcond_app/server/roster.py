"""Introductions: who the clients are, and that they are still the same after a resume."""

from flwr.app import Message, RecordDict
from pydantic import ValidationError

from fedcond.errors import InputError, RunError, listing
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.parcels import DESCRIBE, Briefing, Parcel, Transport, text_of
from fedcond_app.learning.schema import Description, Schema, agree, require_same_form
from fedcond_app.storage.files import read_json
from fedcond_app.storage.run_folder import RunFolder


def introduce(transport: Transport, briefing: Briefing, count: int) -> list[Description]:
    """Ask a simulation's clients to describe their data."""
    parcels = (Parcel(Message(RecordDict(), c, DESCRIBE), briefing) for c in range(count))
    return [
        read_description(reply, f"client {p.client}") for p, reply in transport.deliver(parcels)
    ]


def read_description(reply: Message, sender: str) -> Description:
    if reply.has_error():
        raise RunError(f"{sender} cannot take part: {reply.error.reason}")
    try:
        return Description.model_validate_json(text_of(reply.content, "description"))
    except (KeyError, ValidationError):
        raise RunError(f"{sender} sent a malformed description of its data") from None


def settle(
    present: list[Description], settings: Settings, folder: RunFolder
) -> tuple[list[Description], Schema]:
    """Return the roster and the schema. On a resume they stay, and new sites join as unseen."""
    manifest = read_json(folder.manifest)
    if "roster" not in manifest:
        schema = agree(present, standardize=settings.standardize)
        roster = [{"name": d.name, "fingerprint": d.fingerprint, "seen": d.seen} for d in present]
        folder.note({"roster": roster, "schema": schema.model_dump()})
        return present, schema
    by_name = {description.name: description for description in present}
    known = manifest["roster"]
    if absent := [entry["name"] for entry in known if entry["name"] not in by_name]:
        raise InputError(f"cannot resume without client(s) {listing(absent)}")
    if changed := [e["name"] for e in known if by_name[e["name"]].fingerprint != e["fingerprint"]]:
        raise InputError(f"cannot resume: the data of client(s) {listing(changed)} has changed")
    require_same_form(present)
    returning = [by_name.pop(e["name"]).model_copy(update={"seen": e["seen"]}) for e in known]
    joining = [description.model_copy(update={"seen": False}) for description in by_name.values()]
    return returning + joining, Schema.model_validate(manifest["schema"])
