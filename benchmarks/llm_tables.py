"""The results page's table on what an LLM adds to the rules."""

from pathlib import Path

from benchmarks.published import rows_in
from benchmarks.tabulate import HEADER, cells, gpu, markdown


def beyond_rules(folder: Path) -> str:
    """A row for each problem that the rules ran on, so that one which an LLM's run lacks cannot drop out."""
    with_llm, rows = {row.name: row.result for row in rows_in(folder / "llm")}, []
    for row in rows_in(folder / "rules"):
        rules = dict(zip(HEADER, cells(row.name, row.result), strict=True))
        before = (row.name, gpu(row.result), rules["Stock ms, mode"], rules["Speedup"], rules["Over the floor"])
        if result := with_llm.get(row.name):
            own = dict(zip(HEADER, cells(row.name, result), strict=True))
            further = f"{result['speedup'] / row.result['speedup']:.2f}x"
            rows.append((*before, own["Speedup"], own["95% interval"], further, own["Error ratio"], own["What won"]))
        else:
            rows.append((*before, "not finished", "", "", "", ""))
    header = ("Problem", "GPU", "Stock ms, mode", "Rules alone", "Over the floor", "With an LLM", "95% interval")
    return markdown((*header, "Over the rules", "Error ratio", "What won"), rows)
