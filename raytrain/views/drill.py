"""The result of `raytrain drill`, as text."""

import collections
from typing import Any

from raytrain.views.tables import table


def drill_report(rows: list[dict[str, Any]]) -> str:
    cells, explanations = [], collections.defaultdict(list)
    for row in rows:
        known = row["seconds_lost"] is not None
        cost = (f"{row['seconds_lost']:.1f}", str(row["steps_redone"])) if known else ("", "")
        where = f" at step {row['first_step']}: the {row['differs']}" if row["differs"] else ""
        cells.append([row["fault"], *cost, row["verdict"] + where])
        explanations[row["explanation"]].append(row["fault"])
    notes = [f"{', '.join(faults)}: {text}" for text, faults in explanations.items() if text]
    return "\n\n".join([table(["fault", "seconds lost", "steps redone", "verdict"], cells), *notes])
