"""A run's folder. Finished work is appended at once, and the same configuration resumes from it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from filelock import FileLock, Timeout

from rdkv.bench.base import Job, Record
from rdkv.errors import RdkvError
from rdkv.experiment.formats import FORMAT_VERSION, as_csv, read_config
from rdkv.files import write_atomically

MERGE_WAIT_S = 120  # for another shard that is merging
NOT_SETTINGS = ("format_version", "environment")


def job_id(key: Record) -> str:
    return "/".join(map(str, key.values()))


def read_records(path: Path) -> tuple[list[Record], int]:
    """The records of every job that was written whole, and the bytes that they take."""
    records: list[Record] = []
    whole = size = whole_size = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):
                break
            size += len(line)
            if line.strip():
                try:
                    records.append(json.loads(line))
                    complete = len(records) - whole == records[-1]["job_lines"]
                except (ValueError, KeyError, TypeError):
                    raise RdkvError(
                        f"{path}, line {number} is damaged; delete it and all later lines to resume"
                    ) from None
                if complete:
                    whole, whole_size = len(records), size
    return records[:whole], whole_size


class Store:
    def __init__(self, folder: Path, settings: dict[str, Any], environment: dict[str, Any]) -> None:
        self.folder, self.samples = folder, folder / "samples.jsonl"
        if (folder / "config.yaml").exists():
            _check_same_run(folder, settings)
        elif self.samples.exists() or (folder / "summary.csv").exists():
            raise RdkvError(f"{folder} holds results but no config.yaml; choose another out=")
        else:
            config = {"format_version": FORMAT_VERSION, **settings, "environment": environment}
            write_atomically(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        self.samples.touch()
        self.records, size = read_records(self.samples)
        os.truncate(self.samples, size)  # a job that was cut off is run again

    def append(self, key: Record, records: list[Record]) -> None:
        self._write([{**key, **record, "job": job_id(key), "job_lines": len(records)} for record in records])

    def _write(self, records: list[Record]) -> None:
        with self.samples.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            os.fsync(file.fileno())
        self.records += records

    def unfinished(self, jobs: Sequence[Job]) -> list[Job]:
        finished = {record["job"] for record in self.records}
        return [job for job in jobs if job_id(job.key) not in finished]

    def gather_shards(self, settings: dict[str, Any]) -> None:
        """Take in the jobs that shards under this folder have finished."""
        finished = {record["job"] for record in self.records}
        for samples in sorted(self.folder.glob("shard-*/samples.jsonl")):
            _check_same_run(samples.parent, settings)
            records = [record for record in read_records(samples)[0] if record["job"] not in finished]
            finished.update(record["job"] for record in records)
            self._write(records)

    def table(self, jobs: Sequence[Job]) -> pd.DataFrame:
        """The records in the order of the jobs, whichever order they finished in."""
        places = {job_id(job.key): place for place, job in enumerate(jobs)}
        return pd.DataFrame(sorted(self.records, key=lambda record: places[record["job"]]))

    def write_tables(self, tables: dict[str, pd.DataFrame]) -> None:
        for name, table in tables.items():
            write_atomically(self.folder / f"{name}.csv", as_csv(table))


def _check_same_run(folder: Path, settings: dict[str, Any]) -> None:
    saved = {key: value for key, value in read_config(folder).items() if key not in NOT_SETTINGS}
    if changed := differences(saved, settings):
        raise RdkvError(f"{folder} holds a run with another {', '.join(changed)}; choose another out=")


def differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Dotted names of the settings that differ. A missing one counts as null, so later versions can add some."""
    names = []
    for key in dict.fromkeys([*saved, *given]):
        old, new = saved.get(key), given.get(key)
        if isinstance(old, dict | None) and isinstance(new, dict | None):
            names += [f"{key}.{name}" for name in differences(old or {}, new or {})]
        elif old != new:
            names.append(key)
    return names


@contextmanager
def open_store(
    folder: Path, settings: dict[str, Any], environment: dict[str, Any], wait: bool = False
) -> Iterator[Store]:
    """The lock is the operating system's, so a killed run leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=MERGE_WAIT_S if wait else 0):
            yield Store(folder, settings, environment)
    except Timeout:
        raise RdkvError(f"another run is writing to {folder}; wait for it, or choose another out=") from None
    except OSError as error:
        raise RdkvError(
            f"{error} (results in {folder}); finished samples are kept, and the same command resumes"
        ) from None
