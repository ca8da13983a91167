"""The version of a run's folder. docs/formats.md describes its files."""

from pathlib import Path
from typing import Any

import yaml

from rdkv.errors import RdkvError
from rdkv.files import read_text

FORMAT_VERSION = 1


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(folder / "config.yaml"))
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict) or config.get("format_version") != FORMAT_VERSION:
        raise RdkvError(f"{folder} is not a run that this rdkv can read (format {FORMAT_VERSION}); choose another out=")
    return config
