import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import require_program

EXAMPLE = Path(__file__).parents[2] / "examples" / "guard.go"
WORKER = """package main

import (
	"fmt"
	"os"
	"shop/guard"
	"strings"
)

func main() {
	pay := func(operationID string) (any, error) {
		if os.Args[3] == "die-before" {
			os.Exit(9)
		}
		paid, _ := os.ReadFile("ledger")
		err := os.WriteFile("ledger", append(paid, operationID+"\\n"...), 0o600)
		if os.Args[3] == "die-after" {
			os.Exit(9)
		}
		return "paid", err
	}
	find := func(operationID string) (any, error) {
		if paid, _ := os.ReadFile("ledger"); strings.Contains(string(paid), operationID) {
			return "paid", nil
		}
		return nil, nil
	}
	store := guard.Store{URL: os.Args[1], Token: os.Args[2]}
	write := guard.Write{Name: "refund", Act: pay, Find: find}
	fmt.Println(store.Guard("order/7", "c1", write, map[string]any{"order": 7}))
}
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    module = tmp_path_factory.mktemp("shop")
    (module / "guard").mkdir()
    shutil.copy(EXAMPLE, module / "guard")
    (module / "go.mod").write_text("module shop\ngo 1.18\n")
    (module / "main.go").write_text(WORKER)
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "GOCACHE": str(module / "cache"), "CGO_ENABLED": "0"}
    build = [require_program("go"), "build", "-o", "worker"]
    subprocess.run(build, cwd=module, env=os.environ | offline, check=True)
    return module / "worker"


@pytest.mark.parametrize("first, status", [("live", 0), ("die-before", 9), ("die-after", 9)])
def test_the_go_guard_pays_once_wherever_its_first_worker_dies(worker, service, tmp_path, first, status):
    command = [worker, service.url, service.token("writer")]
    ran = [
        subprocess.run([*command, fate], cwd=tmp_path, capture_output=True, encoding="utf-8")
        for fate in (first, "live", "live")
    ]
    assert [each.returncode for each in ran] == [status, 0, 0]
    assert [each.stdout for each in ran[1:]] == ["paid <nil>\n"] * 2
    assert (tmp_path / "ledger").read_text().split() == [service.local.call("order/7", "c1").operation_id]
