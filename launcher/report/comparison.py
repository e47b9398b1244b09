"""The outcome of `launch eval` as tables, for the terminal and for the run's page."""

from typing import Any

from rich.table import Column, Table

from launcher.report.terminal import loss_text, stdout

SCORES = {"loss": "Loss", "exact_match": "Exact match", "finished": "Stops by itself"}
ANSWERS = {"prompt": "Prompt", "reference": "Expected", "base": "Base", "tuned": "Tuned"}
SHOWN_CHARACTERS = 160
Comparison = dict[str, Any]


def score_rows(comparison: Comparison) -> list[list[str]]:
    """The first row holds the headings."""
    models = [name for name in ("base", "tuned") if comparison[name]]
    rows = [["", *map(str.title, models)]]
    for key, title in SCORES.items():
        values = [comparison[name][key] for name in models]
        if key == "loss":
            rows.append([title, *map(loss_text, values)])
        elif None not in values:
            rows.append([title, *(f"{value:.1%}" for value in values)])
    return rows


def label_rows(comparison: Comparison) -> list[list[str]]:
    """Empty unless the answers are a few labels."""
    before = comparison["base"] and comparison["base"]["labels"]
    rows = [
        [
            label,
            f"{scores['examples']:,}",
            *([f"{before[label]['f1']:.2f}"] if before else []),
            *(f"{scores[key]:.2f}" for key in ("f1", "precision", "recall")),
        ]
        for label, scores in (comparison["tuned"]["labels"] or {}).items()
    ]
    headings = ["Label", "Rows", *["Base F1"] * bool(before), "Tuned F1", "Precision", "Recall"]
    return [headings, *rows] if rows else []


def show_comparison(comparison: Comparison) -> None:
    stdout.print(f"{comparison['examples']:,} examples")
    for headings, *rows in filter(None, (score_rows(comparison), label_rows(comparison))):
        numbers = (Column(heading, justify="right") for heading in headings[1:])
        table = Table(Column(headings[0], overflow="fold"), *numbers, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        stdout.print("", table)
    stdout.print("\nThe rows with the highest loss:")
    for case in comparison["worst"][:3]:
        stdout.print(f"\n{case['origin']}  loss {loss_text(case['loss'])}")
        for key, title in ANSWERS.items():
            if case[key] is not None:
                line = " ".join(case[key].split())
                ending = "..." * (len(line) > SHOWN_CHARACTERS)
                stdout.print(f"  {title:9}{line[:SHOWN_CHARACTERS]}{ending}")
