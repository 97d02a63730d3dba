"""The flags that say how to read a text file, which `catalog` and `score` share."""

from typing import Annotated

import typer

Lists = Annotated[
    list[str] | None,
    typer.Option("--list", metavar="COLUMN=SEPARATOR", help="Split a column's texts into lists."),
]
Delimiter = Annotated[str | None, typer.Option(help="What divides a CSV file's columns.")]
Encoding = Annotated[str | None, typer.Option(help="A text file's encoding.")]


def separators_in(lists: list[str] | None) -> dict[str, str]:
    separators = dict(own.partition("=")[::2] for own in lists or ())
    if not all(separators.values()):
        raise typer.BadParameter("--list takes a column and a separator, as in --list genres='|'")
    return separators
