"""Markdown table output for the benchmark scripts."""

import argparse
from collections.abc import Collection, Iterator, Sequence

Rows = Iterator[Sequence[object]]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help preserves the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def parse_with_tables(parser: argparse.ArgumentParser, table_names: Collection[str]) -> argparse.Namespace:
    """Parse the command line with a last positional `tables`: any of `table_names`, or all of them if none is given."""
    choices = ", ".join(table_names)
    parser.add_argument("tables", nargs="*", default=list(table_names), help=f"any of {choices}; all by default")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.tables if name not in table_names]:
        parser.error(f"unknown tables: {', '.join(unknown_names)}; expected any of {choices}")
    return arguments
