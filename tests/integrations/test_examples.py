"""Each framework's example behaves as the plain one does."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import firstcause

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def story(tmp_path, monkeypatch, capsys):
    """What an example prints before a decision, after it, and once more; and how often it pays."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delenv("PAYMENTS_URL", raising=False)

    def told(name, decision):
        db, ledger = tmp_path / f"{name}.db", tmp_path / f"{name}.jsonl"
        ledger.touch()
        monkeypatch.setenv("FIRSTCAUSE_DB", str(db))
        monkeypatch.setenv("LEDGER_FILE", str(ledger))
        monkeypatch.setattr(sys, "argv", [name, "r"])
        for number in range(4):
            if number == 2:
                with firstcause.open(db) as store:
                    store.decide("r", "call_refund", decision)
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, len(ledger.read_text().splitlines())

    return told


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("refund_*.py")} - {"refund_plain.py"})
)
@pytest.mark.parametrize(("decision", "refunds"), [("approve", 1), ("reject", 0)])
def test_an_example_prints_and_pays_what_the_plain_one_does(story, name, decision, refunds):
    printed, _ = story("refund_plain.py", decision)
    assert story(name, decision) == (printed, refunds)


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("openai_agents", "agents"),
        ("pydantic_ai", "pydantic_ai"),
        ("phaseo", "phaseo_agent"),
        ("langgraph", "langgraph"),
        ("langchain", "langchain"),
    ],
)
def test_an_integration_without_its_framework_names_the_extra(module, package):
    code = f"import sys; sys.modules[{package!r}] = None; import firstcause.integrations.{module}"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"pip install 'firstcause[{module.replace('_', '-')}]'" in ended.stderr.splitlines()[-1]
