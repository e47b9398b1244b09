"""The findings, for people."""

import json

from launcher.preflight.diagnosis import Diagnosis
from launcher.report.terminal import console

STYLES = {"note": "cyan", "repair": "yellow", "refuse": "red"}
VERDICTS = {"healthy": "healthy", "repair": "repairable", "refuse": "refused"}


def _printable(text: str) -> str:
    """Escape control characters and line breaks, which a model's files can put in a message."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _brief(value: object) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def show(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        console.print(
            f"{finding.severity} [{finding.code}]", style=STYLES[finding.severity], end=" "
        )
        lines = [f"{finding.file}: {finding.message}"]
        if finding.severity != "note":
            lines.append(f"    {finding.consequence}")
        if finding.old is not None or finding.new is not None:
            lines.append(f"    {_brief(finding.old)} -> {_brief(finding.new)}")
        console.print("\n".join(map(_printable, lines)))
    console.print(
        _printable(f"Preflight of {diagnosis.model}: {VERDICTS[diagnosis.verdict]}"), style="bold"
    )
