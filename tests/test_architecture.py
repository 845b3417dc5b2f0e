"""Structural rules that import-linter cannot express."""

import ast
import re

import pytest

from support.machine import ROOT

SQL_STATEMENT = re.compile(
    r"\bSELECT\s|\b(INSERT|REPLACE)\s.*\bINTO\b|\b(REPLACE INTO|DELETE FROM|PRAGMA)\s"
    r"|\bUPDATE \w+ SET\b|\b(CREATE|ALTER|DROP) (TABLE|INDEX)\b"
)


def find_sql_lines(path):
    """Return the line numbers of SQL strings, and of accesses to a store's `db` connection."""
    return [
        node.lineno
        for node in ast.walk(ast.parse(path.read_text()))
        if (isinstance(node, ast.Constant) and SQL_STATEMENT.search(str(node.value)))
        or (isinstance(node, ast.Attribute) and node.attr in ("db", "query_value"))
    ]


@pytest.mark.parametrize("package", ["agent/pqd_agent", "coordinator/pqd_coordinator", "shared/pqd_shared"])
def test_sql_is_only_in_storage_package(package):
    paths = [path.relative_to(ROOT / package) for path in (ROOT / package).rglob("*.py")]
    sql_paths = [path for path in paths if find_sql_lines(ROOT / package / path)]

    assert sql_paths
    assert [str(path) for path in sql_paths if path.parts[0] != "storage"] == []
