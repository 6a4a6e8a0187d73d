"""What the user has said about their files. None means that the reader must find out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    label_column: str = ""
    client_column: str = ""
    group_column: str = ""
    ignore_columns: tuple[str, ...] = ()
    categorical_columns: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    image_size: tuple[int, int] | None = None  # height, width
    image_channels: int | None = None
    numeric_label: bool = False  # the label is a quantity, not a class
    one_client: bool = False  # all that is read belongs to one site
    labelled: bool = True
    model_columns: tuple[str, ...] = ()  # a trained model's columns: read these and no others
