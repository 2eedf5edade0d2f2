"""The tabular estimators beside default HistGradientBoosting, CatBoost and RealMLP.

    python -m benchmarks.tabular [TABLE ...] [--tuning] [--models netkiln,HGB] [--results FILE]

The error is 1 - R² or 1 - AUC on a quarter of the rows. The time is the CPU time of fitting and
predicting on one thread; netkiln starts each table with an empty compile cache. A peer's result
that is in the file already is not measured again.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from sklearn.metrics import r2_score, roc_auc_score
from threadpoolctl import threadpool_limits

import netkiln as nk
from benchmarks.tabular.models import MODELS
from benchmarks.tabular.tables import REPORT, TUNING, Table, split

Results = dict[str, dict[str, dict[str, float]]]
"""By table and model, the error and the seconds."""


def error_of(y: Any, predicted: Any) -> float:
    """`predicted` has numbers, or the probability of each class."""
    if predicted.ndim == 1:
        return 1 - float(r2_score(y, predicted))
    scores = predicted[:, 1] if predicted.shape[1] == 2 else predicted
    return 1 - float(roc_auc_score(y, scores, multi_class="ovr"))


def measure(name: str, table: Table, effort: float) -> dict[str, float]:
    x, test_x, y, test_y = split(table)
    has_classes = table.task == "classification"
    model, prepared = MODELS[name](x, has_classes)
    if name == "netkiln":
        model.set_params(effort=effort)
    with tempfile.TemporaryDirectory() as cache, threadpool_limits(1), nk.settings(threads=1):
        os.environ["NETKILN_CACHE"] = cache
        start = time.process_time()
        model.fit(prepared(x), y)
        predicted = (model.predict_proba if has_classes else model.predict)(prepared(test_x))
        seconds = time.process_time() - start
    shape = {"rows": len(x) + len(test_x), "columns": x.shape[1]}
    return {"error": error_of(test_y, predicted), "seconds": seconds, **shape}


def markdown(results: Results) -> str:
    """A row for each table, then netkiln's ratios to each peer in the geometric mean."""
    names = [name for name in MODELS if any(name in row for row in results.values())]
    lines = [["table", "rows x columns", *names], ["---", *["--:"] * (len(names) + 1)]]
    for table, row in results.items():
        best = min(row.values(), key=lambda result: result["error"])
        cells = {name: f"{x['error']:#.3g} in {x['seconds']:.1f} s" for name, x in row.items()}
        cells |= {name: f"**{cells[name]}**" for name in row if row[name] is best}
        shape = f"{best['rows']:,} x {best['columns']}"
        lines.append([table, shape, *(cells.get(name, "") for name in names)])
    for key, title in {"error": "error", "seconds": "CPU time"}.items():
        pairs = [
            [(x["netkiln"], x[n]) for x in results.values() if {"netkiln", n} <= {*x}]
            for n in names
        ]
        means = [f"{geometric_mean(a[key] / b[key] for a, b in x):.2f}" if x else "" for x in pairs]
        lines.append([f"netkiln's {title} over theirs", "", *means])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="names; by default the whole list")
    parser.add_argument("--tuning", action="store_true", help="use the tuning list")
    parser.add_argument("--models", default="netkiln,HGB,CatBoost", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--effort", type=float, default=1.0, help="netkiln's")
    parser.add_argument("--results", type=Path, default=Path("build/tabular.json"))
    arguments = parser.parse_args()
    tables, path = TUNING if arguments.tuning else REPORT, arguments.results
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    chosen = arguments.tables or list(tables)
    for table in chosen:
        row = results.setdefault(table, {})
        for name in arguments.models.split(","):
            if name == "netkiln" or name not in row:
                row[name] = measure(name, tables[table], arguments.effort)
                path.write_text(json.dumps(results, indent=1))
    print(markdown({table: results[table] for table in chosen}))


if __name__ == "__main__":
    main()
