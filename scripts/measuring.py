"""The command line and the output that the measuring scripts share."""

import argparse
from pathlib import Path

import pandas as pd


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="a CSV file for the table")
    return parser


def report(table: pd.DataFrame, out: Path | None) -> None:
    print(table.to_string(index=False))
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(out, index=False)
