"""A sweep's results for one case: JSON lines, appended as they come, so that an interrupted sweep loses none."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deltawave.runtime.files import write_atomically

FORMAT = 1


class Results:
    """The first line says what was measured, and on what. Each other line is a record with a `key`."""

    def __init__(self, path: Path, header: Mapping[str, Any]) -> None:
        self._path = path
        header = {"format": FORMAT, **header}
        lines = _read_lines(path) if path.exists() else []
        if not lines:
            write_atomically(path, f"{json.dumps(header)}\n".encode())
            lines = [header]
        for field, wanted in header.items():
            if (found := lines[0].get(field)) != wanted:
                raise ValueError(f"{path} holds another sweep: its {field} is {found}, not {wanted}; use a new folder")
        self._records = {record.get("key"): record for record in lines[1:]}

    def get(self, key: str) -> dict[str, Any] | None:
        return self._records.get(key)

    def add(self, key: str, **fields: Any) -> dict[str, Any]:
        record = self._records[key] = {"key": key, **fields}
        lines = self._path.read_bytes()
        with self._path.open("ab") as file:
            file.write(b"\n" * (not lines.endswith(b"\n")) + f"{json.dumps(record)}\n".encode())
        return record

    @property
    def failures(self) -> dict[str, str]:
        return {str(key): record["failure"] for key, record in self._records.items() if "failure" in record}


def _read_lines(path: Path) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        try:
            record = json.loads(line)
        except ValueError:
            # A record that was cut short is measured again. Without the first line, this is not our file.
            if records or not line.strip():
                continue
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, line {number}: this is not a sweep's record")
        records.append(record)
    return records
