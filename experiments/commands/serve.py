"""`fedcond predict` and `fedcond export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fedcond.errors import InputError
from fedcond.experiments.commands.arguments import gather

RunFolder = Annotated[Path, Argument(help="A run folder, or a site's state folder.")]
Client = Annotated[str | None, Option(help="A client of the run, by name.")]
Reference = Annotated[Path | None, Option(help="A new site's data, labelled if it can be.")]
Reading = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="How to read the files.")
]


def predict(
    run_dir: RunFolder,
    source: Annotated[Path, Argument(metavar="INPUT", help="Images, a table or an .npz file.")],
    pairs: Reading = None,
    *,
    out: Annotated[Path, Option(help="The CSV file to write.")],
    client: Client = None,
    reference: Reference = None,
) -> None:
    """Label new samples with one client's model."""
    from fedcond_app.storage.files import write_csv

    frame = _model(run_dir, client, reference, pairs, out, source).predict(source)
    frame = frame.round(dict.fromkeys(frame.filter(regex=r"^p(robability$|\()"), 6))
    write_csv(out, list(frame.columns), frame.itertuples(index=False))
    echo(f"Wrote {len(frame)} predictions to {out}")


def export(
    run_dir: RunFolder,
    *,
    out: Annotated[Path, Option(help="The .pt2 file to write.")],
    client: Client = None,
    reference: Reference = None,
) -> None:
    """Save one client's model as a file that needs only PyTorch."""
    if out.suffix != ".pt2":
        raise InputError(f"--out must end in .pt2, which torch.export.load expects, not {out.name}")
    _model(run_dir, client, reference, None, out).export(out)
    echo(f"Wrote {out}; load it with torch.export.load(path).module()")


def _model(
    run: Path, client: Client, reference: Reference, pairs: Reading, out: Path, *inputs: Path
) -> Any:
    from fedcond_app.serving.runs import open_model, require_harmless

    require_harmless(out, run, *inputs, reference)
    model = open_model(run, client, reference, gather(pairs, None))
    if not model.labelled:
        echo(f"Found no labels in {reference}, so the site is served from its inputs alone.")
    if model.training_steps:
        echo(f"This method trains for a new site: it took {model.training_steps} steps.")
    return model
