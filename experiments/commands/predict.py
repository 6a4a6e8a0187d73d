"""`fedcond predict` and `fedcond export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcond.errors import InputError, suggestion
from fedcond.experiments.commands import terminal
from fedcond_app.storage.files import read_json, write_csv
from fedcond_app.storage.run_folder import RunFolder, find_model

if TYPE_CHECKING:
    from fedcond_app.serving.saved import ClientModel

_READING_KEYS = ("label-column", "label-map", "missing-values", "header", "decimal", "encoding")
_MACHINE_KEYS = ("embedding", "data-dir")


def predict_command(
    run: Path,
    source: Path,
    out: Path,
    client: str | None,
    reference: Path | None,
    reading: Mapping[str, Any],
) -> None:
    known = (*_READING_KEYS, *_MACHINE_KEYS)
    if strangers := [key for key in reading if key not in known]:
        raise InputError(
            f"predict has no setting {strangers[0]!r}; {suggestion(strangers[0], known)}"
        )
    _require_harmless(out, run, source, reference)
    if _is_ensemble(run):
        if reference is not None:
            raise InputError("an ensemble serves a new site as it is, without --reference")
        from fedcond_app.ensemble.saved import predict

        frame = predict(RunFolder(find_model(run)), source, client, reading)
    else:
        frame = _model(run, client, reference, reading).predict(source).round(6)
    write_csv(out, list(frame.columns), frame.itertuples(index=False))
    terminal.say(f"Wrote {len(frame)} predictions to {out}")


def export_command(run: Path, out: Path, client: str | None, reference: Path | None) -> None:
    if out.suffix != ".pt2":
        raise InputError(f"--out must end in .pt2, which torch.export.load expects, not {out.name}")
    _require_harmless(out, run, reference)
    if _is_ensemble(run):
        raise InputError("export writes PyTorch models; `fedcond predict` serves an ensemble")
    _model(run, client, reference, {}).export(out)
    terminal.say(f"Wrote {out}; load it with torch.export.load(path).module()")


def _is_ensemble(run: Path) -> bool:
    return "kind" in read_json(RunFolder(find_model(run)).card)


def _model(
    run: Path, client: str | None, reference: Path | None, reading: Mapping[str, Any]
) -> "ClientModel":
    if client is not None and reference is not None:
        raise InputError("give --client or --reference, not both")
    from fedcond_app.serving.saved import SavedRun

    saved = SavedRun(run, reading)
    if reference is None:
        return saved.client(client)
    model = saved.new_site(reference)
    if model.training_steps:
        terminal.say(f"This method trains for a new site: it took {model.training_steps} steps.")
    return model


def _require_harmless(out: Path, run: Path, *inputs: Path | None) -> None:
    for path in (run, *filter(None, inputs)):
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
    if out.is_dir():
        raise InputError(f"--out must be a file, but {out} is a folder")
    own = [run / name for name in ("result.json", "metrics.csv", "model.json", "run.json")]
    if out.exists() and any(p and p.exists() and out.samefile(p) for p in (*inputs, *own)):
        raise InputError(f"--out would overwrite {out}, which is an input")
