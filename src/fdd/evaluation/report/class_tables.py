"""The report's tables of scores by class."""

from typing import NamedTuple

from fdd.evaluation.class_results import ClassRow
from fdd.evaluation.report.summary import describe_dominant_class
from fdd.evaluation.results import Results


class ClassTable(NamedTuple):
    """The table of one method. Each of `classes` has one row for each metric that applies to it."""

    method: str
    metrics: list[str]
    classes: list[list[ClassRow]]
    note: str


def build_class_tables(results: Results) -> list[ClassTable]:
    """Return a table for each method other than `none`, or for `none` if it is the only one."""
    if results.classes is None:
        return []
    tables = []
    for method in results.methods[1:] or results.methods:
        rows_by_class = results.classes.build_rows(method, results.overall_conditions)
        classes = sorted(rows_by_class.values(), key=lambda rows: -rows[0].instance_count)
        metrics = list(dict.fromkeys(row.metric for rows in classes for row in rows))
        tables.append(ClassTable(method, metrics, classes, describe_dominant_class(results, method)))
    return tables
