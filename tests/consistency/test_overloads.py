"""One test for each overload. `docs/testing.md` says what it covers, and lists the options."""

import pytest
from parameterized import parameterized

from tests.consistency import audit, known, sources


class TestOverloads:
    @pytest.fixture(autouse=True)
    def _settings(self, request, runner, selection):
        self.request, self.runner, self.selection = request, runner, selection

    @parameterized.expand(
        [(op,) for op in sources.subjects()],
        name_func=lambda _function, _number, given: audit.name_of_test(given.args[0]),
    )
    def test(self, op):
        findings = audit.audit(op, self.runner, self.selection, known.rows())
        if self.request.config.option.update_untraceable:
            self.request.node.user_properties.append(
                ("untraceable", {str(op): findings.untraceable})
            )
            findings.misfiled.clear()
        if findings.unexpected or findings.stale or findings.misfiled:
            rows = audit.rows_to_add(findings, self.runner.runtime.platform)
            self.request.node.user_properties += [("row to add", row) for row in rows]
            spec = self.request.config.option.runtime
            pytest.fail(audit.report(findings, spec, self.runner.target), pytrace=False)
        if not findings.exercised:
            if sources.is_ours(op) and not self.selection.is_narrowed:
                pytest.fail(f"Nothing exercises {op}: add to tests/consistency/samples/", False)
            pytest.skip("no chosen sample that PyTorch can put in a graph")
