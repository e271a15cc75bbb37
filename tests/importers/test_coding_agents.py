import json
import os

import pytest

import firstcause
from firstcause.api.importers.files import Broken, Imported, Skipped, import_files
from tests.support.cli import run
from tests.support.imports import chat, first_cause, imported, of_type
from tests.support.service import Service
from tests.support.session_files import ClaudeCodeLog, CodexLog, at, written


def claude_code():
    log = ClaudeCodeLog().user("Fix the tests")
    log.block(1, {"type": "thinking", "thinking": "Hm.", "signature": "sig"}, 1).says(1, "Looking.", 2)
    # The first call is answered before the response has ended.
    log.calls(1, "t1", "Read", 3, file_path="log.txt").result("t1", "Error: the first line of a file")
    log.calls(1, "t2", "Bash", 40, command="pytest").result("t2", "Exit code 2\n1 failed: café", True)
    return log.says(2, "One test fails.", 9).add("system", subtype="turn_duration")


def codex():
    log = CodexLog(base_instructions={"text": "Be brief."}).user("Fix the tests")
    log.item("reasoning", id="rs_1", summary=[], encrypted_content="x").calls("c1", command="pytest")
    log.calls("c2", command="ls").result("c1", "Exit code: 2\nWall time: 1 seconds\nOutput:\n1 failed")
    log.result("c2", "Exit code: 0\nWall time: 0 seconds\nOutput:\nError.txt").counts(100).counts(0)
    return log.says("One test fails.").counts(200).event("task_complete")


def tokens(store, *run_ids):
    used = [event.facts.get("usage", [0, 0]) for run_id in run_ids for event in store.events(run_id)]
    return [sum(each[0] for each in used), sum(each[1] for each in used)]


def failures(store, run_id):
    return [event.data["error"] for event in of_type(store, run_id, "tool.failed")]


def load(store, folder, log):
    return imported(store, written(folder / "session.jsonl", log.lines))


def test_claude_code_keeps_times_models_errors_and_each_response_once(store, tmp_path):
    opening = [{"type": "summary", "summary": "Tests", "leafUuid": "x"}, {"type": "mode", "sessionId": "s1"}]
    lines = claude_code().lines
    [result] = import_files(store, [written(tmp_path / "s.jsonl", [*opening, *lines, *lines[:3]])])
    assert (result.run_id, result.calls, result.errors) == ("s1", 2, 1)
    assert [(e.step, e.at, e.model, e.request_id) for e in of_type(store, "s1", "model.responded")] == [
        (0, at(5), "claude-sonnet-4-5", "req_1"),
        (1, at(7), "claude-sonnet-4-5", "req_2"),
    ]
    assert tokens(store, "s1") == [200, 49]
    assert failures(store, "s1") == [{"exit_code": 2, "message": "Exit code 2\n1 failed: café"}]
    assert (store.run("s1").status, store.run("s1").started_at) == ("completed", at(0))
    assert first_cause(store, "s1").tool == "Bash"
    reply = store.transcript("s1", "anthropic")["messages"][1]["content"]
    assert [block["type"] for block in reply] == ["thinking", "text", "tool_use", "tool_use"]


def test_codex_keeps_times_models_errors_and_each_count_once(sqlite_store, tmp_path):
    [run_id] = load(sqlite_store, tmp_path, codex())
    responses = of_type(sqlite_store, run_id, "model.responded")
    assert [(e.at, e.model, e.facts["usage"], e.facts["cached"]) for e in responses] == [
        (at(7), "gpt-5-codex", [100, 7], 50),
        (at(13), "gpt-5-codex", [200, 7], 100),
    ]
    assert failures(sqlite_store, run_id) == [{"exit_code": 2, "message": "Exit code 2\n1 failed"}]
    assert chat(sqlite_store, run_id)[:3] == [
        ("system", "Be brief."),
        ("user", "Fix the tests"),
        ("assistant", ["shell", "shell"]),
    ]
    assert sqlite_store.run(run_id).status == "completed"


def test_codex_of_before_logged_a_count_ahead_of_its_response(sqlite_store, tmp_path):
    log = CodexLog().user("Go").counts(100).calls("c1").result("c1", "ok").counts(200).says("Done.")
    [run_id] = load(sqlite_store, tmp_path, log)
    assert [e.facts["usage"][0] for e in of_type(sqlite_store, run_id, "model.responded")] == [100, 200]


def test_the_first_codex_logged_bare_items(sqlite_store, tmp_path):
    items = [line["payload"] for line in codex().lines if line["type"] == "response_item"]
    header = {"id": "old", "timestamp": "2025-08-01T10:00:00Z", "instructions": None}
    [result] = import_files(
        sqlite_store, [written(tmp_path / "a", [header, {"record_type": "state"}, *items])]
    )
    assert (result.run_id, result.calls, result.errors) == ("old", 2, 1)


@pytest.mark.parametrize("make", [claude_code, codex])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_session_that_grows_extends_its_run_and_counts_nothing_twice(sqlite_store, tmp_path, make, stride):
    path = written(tmp_path / "whole.jsonl", make().lines)
    with firstcause.open(tmp_path / "whole.db") as whole:
        [expected] = import_files(whole, [path])
        used = tokens(whole, expected.run_id)
    lines = path.read_bytes().splitlines(keepends=True)
    for count in range(1, len(lines), stride):
        # The line after these is still being written.
        (part := tmp_path / "part.jsonl").write_bytes(b"".join(lines[:count]) + lines[count][: -count * 3])
        assert [type(each) for each in import_files(sqlite_store, [part])] == [Imported]
    [result] = import_files(sqlite_store, [path])
    assert (result.run_id, result.calls, result.errors) == (expected.run_id, 2, 1)
    assert tokens(sqlite_store, result.run_id) == used
    assert chat(sqlite_store, result.run_id)[-1] == ("assistant", "One test fails.")
    assert sqlite_store.run(result.run_id).status == "completed"
    assert [each.new for each in import_files(sqlite_store, [path, part])] == [False, False]


def test_a_session_that_grows_has_the_status_of_its_whole_file(store, tmp_path):
    log = claude_code()
    for grow, status in (
        (lambda: log.user("<command-name>/cost</command-name>"), "completed"),
        (lambda: log.user("Go on").calls(3, "t3", "Read"), "running"),
        (lambda: log.result("t3", "ok").says(4, "Done."), "completed"),
        (lambda: log.user("Again").user("[Request interrupted by user]"), "cancelled"),
        (lambda: log.user("No, go on"), "running"),
    ):
        load(store, tmp_path, log)
        load(store, tmp_path, grow())
        assert store.run("s1").status == status
    assert store.verify().ok


def test_a_guarded_run_cannot_be_extended(sqlite_store):
    sqlite_store.append("r", [{"type": "run.started"}, {"type": "run.cancelled"}])
    with pytest.raises(firstcause.Refused, match="is guarded"):
        sqlite_store.append("r", {"type": "run.extended"})


def test_over_http_a_session_grows_and_a_changed_past_is_refused(tmp_path):
    log = claude_code()
    with Service(str(tmp_path / "store.db")) as service, service.open() as store:
        load(store, tmp_path, log)
        load(store, tmp_path, log.user("Thanks").says(3, "Welcome."))
        assert chat(store, "s1")[-2:] == [("user", "Thanks"), ("assistant", "Welcome.")]
        seq = store.run("s1").seq
        log.lines[2]["message"]["content"][0]["text"] = "Edited."
        [broken] = import_files(store, [written(tmp_path / "edited", log.user("More").lines)])
        assert "run s1 already holds has changed, at or before 2026-03-01 09:00:04" in broken.cause
        assert store.run("s1").seq == seq


def test_an_erased_session_stays_erased(sqlite_store, tmp_path):
    load(sqlite_store, tmp_path, claude_code())
    sqlite_store.erase("s1", reason="asked")
    [result] = import_files(sqlite_store, [written(tmp_path / "a", claude_code().user("More").lines)])
    assert not result.new


@pytest.mark.parametrize("has_own_file", [True, False])
def test_a_sub_agent_is_a_child_of_the_call_that_started_it(sqlite_store, tmp_path, has_own_file):
    main = (
        ClaudeCodeLog()
        .user("Go")
        .calls(1, "t1", "Task", prompt="Count")
        .calls(1, "t2", "Task", prompt="Search")
    )
    agent = ClaudeCodeLog(start=10, isSidechain=True, **({"agentId": "a1"} if has_own_file else {}))
    agent.user("Count").calls(2, "t3", "Bash", command="wc").result("t3", "Exit code 1", True)
    if has_own_file:
        written(tmp_path / "p/s1/subagents/agent-a1.jsonl", agent.lines)
    written(tmp_path / "p/s1.jsonl", main.lines + ([] if has_own_file else agent.lines))
    parent, child = import_files(sqlite_store, [tmp_path / "p"])
    assert (parent.calls, parent.errors, child.calls, child.errors, child.parent) == (2, 0, 1, 1, "s1")
    assert sqlite_store.run(child.run_id).parent.model_dump() == {
        "run_id": "s1",
        "step": 0,
        "tool_call_id": "t1",
    }


@pytest.mark.parametrize("copy_keeps_its_session", [True, False])
def test_a_resumed_session_leaves_out_what_it_copied(sqlite_store, tmp_path, copy_keeps_its_session):
    resumed = ClaudeCodeLog("s2")
    resumed.lines = [
        line | ({} if copy_keeps_its_session else {"sessionId": "s2"}) for line in claude_code().lines
    ]
    load(sqlite_store, tmp_path, claude_code())
    load(sqlite_store, tmp_path, resumed.user("And now?").says(3, "Fixed."))
    load(sqlite_store, tmp_path, resumed.user("Thanks"))
    assert chat(sqlite_store, "s2") == [("user", "And now?"), ("assistant", "Fixed."), ("user", "Thanks")]
    assert tokens(sqlite_store, "s1", "s2") == [300, 54]
    assert [each.run_id for each in sqlite_store.runs(labels={"continues": "s1"})] == ["s2"]


def test_a_gateway_that_repeats_its_ids_makes_no_copy(sqlite_store, tmp_path):
    load(sqlite_store, tmp_path, ClaudeCodeLog("s1").user("A").says(1, "a"))
    load(sqlite_store, tmp_path, ClaudeCodeLog("s2", start=50).user("B").says(1, "b"))
    assert chat(sqlite_store, "s2") == [("user", "B"), ("assistant", "b")]


def test_a_codex_sub_agent_leaves_out_the_history_that_it_was_given(sqlite_store, tmp_path):
    main = codex().user("Go on").calls("c3", "spawn_agent", message="Count").result("c3", "{}")
    source = {"subagent": {"thread_spawn": {"parent_thread_id": main.id}}}
    agent = CodexLog(start=100, forked_from_id=main.id, source=source)
    agent.lines += [line | {"timestamp": at(100).isoformat()} for line in main.lines]
    agent.total = main.total
    load(sqlite_store, tmp_path, main)
    load(sqlite_store, tmp_path, agent.user("Count").counts(0).says("Three.").counts(40))
    assert chat(sqlite_store, agent.id) == [("user", "Count"), ("assistant", "Three.")]
    assert tokens(sqlite_store, agent.id) == [40, 7]
    assert sqlite_store.run(agent.id).parent.tool_call_id == "c3"


def test_joined_files_are_still_one_run_each(sqlite_store, tmp_path):
    first, second = codex(), CodexLog(start=100).user("Hi")
    lines = first.lines + second.lines
    assert imported(sqlite_store, written(tmp_path / "a", lines)) == [first.id, second.id]
    lines = claude_code().lines + ClaudeCodeLog("s2").user("Hi").lines
    assert imported(sqlite_store, written(tmp_path / "b", lines)) == ["s1", "s2"]


def test_a_compaction_replaces_the_history_and_a_rewind_keeps_both_branches(sqlite_store, tmp_path):
    log = claude_code().add("system", subtype="compact_boundary", parentUuid=None)
    fork = log.user("The tests were run.", isCompactSummary=True).lines[-1]["uuid"]
    log.user("Delete them").says(3, "Sure?").user("Fix them", parentUuid=fork).says(4, "Fixed.")
    assert load(sqlite_store, tmp_path, log) == ["s1"]
    said = [text for _, text in chat(sqlite_store, "s1")]
    assert said[1].endswith("The tests were run.") and said[2:] == [
        "Delete them",
        "Sure?",
        "Fix them",
        "Fixed.",
    ]
    assert [event.at for event in of_type(sqlite_store, "s1", "x.rewound")] == [at(13)]


def test_a_refused_call_did_not_run_and_an_interruption_cancels_until_the_user_goes_on(
    sqlite_store, tmp_path
):
    log = ClaudeCodeLog().user("Clean up").calls(1, "t1", "Bash", command="rm -r build")
    log.result("t1", "The user doesn't want to proceed with this tool use.", True)
    load(sqlite_store, tmp_path, log.user("[Request interrupted by user for tool use]"))
    assert of_type(sqlite_store, "s1", "tool.started") == []
    assert of_type(sqlite_store, "s1", "tool.failed")[0].category == "declined"
    assert sqlite_store.run("s1").status == "cancelled"
    load(
        sqlite_store,
        tmp_path,
        log.user("Just list it").says(2, "build").user("<command-name>/exit</command-name>"),
    )
    assert sqlite_store.run("s1").status == "completed"


def test_an_error_of_the_provider_fails_the_run_that_it_ends(sqlite_store, tmp_path):
    body = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    log = ClaudeCodeLog().user("Go").add("system", subtype="api_error", error={"status": 529, "error": body})
    message = {"model": "<synthetic>", "content": [{"type": "text", "text": "API Error: 401 bad key"}]}
    load(sqlite_store, tmp_path, log.add("assistant", message=message, isApiErrorMessage=True))
    assert [event.data["error"] for event in of_type(sqlite_store, "s1", "model.failed")] == [
        {"message": "Overloaded", "code": "overloaded_error", "http_status": 529},
        {"message": "API Error: 401 bad key", "http_status": 401},
    ]
    error = {"message": "Too many", "codex_error_info": {"http_connection_failed": {"http_status_code": 429}}}
    log = CodexLog().user("Go").event("error", **error).event("task_complete", error=error)
    [run_id] = load(sqlite_store, tmp_path, log)
    assert [e.data["error"]["http_status"] for e in of_type(sqlite_store, run_id, "model.failed")] == [429]
    assert [each.status for each in sqlite_store.runs()] == ["failed", "failed"]


def test_codex_results_that_are_errors(sqlite_store, tmp_path):
    unified = "Chunk ID: a1\nWall time: 0.1 seconds\n{}\nOriginal token count: 1\nOutput:\n{}"
    outputs = [
        (json.dumps({"output": "no", "metadata": {"exit_code": 127}}), "Exit code 127\nno"),
        (json.dumps({"output": "aborted", "metadata": {"exit_code": 0}}), None),
        (unified.format("Process exited with code -1", "no"), "Exit code -1\nno"),
        (unified.format("Process exited with code 0", "Exit code: 1"), None),
        (unified.format("Process running with session ID 4", "aborted"), None),
        ("Wall time: 2.0 seconds\naborted by user", "aborted by user"),
        ("exec command rejected by user", "exec command rejected by user"),
        ("apply_patch verification failed: no such line", "apply_patch verification failed: no such line"),
    ]
    log = CodexLog().user("Go")
    for number, (output, _) in enumerate(outputs):
        log.calls(f"c{number}").result(f"c{number}", output)
    flagged = {"Ok": {"isError": True, "content": [{"type": "text", "text": "no such page"}]}}
    log.calls("m", "wiki").event("mcp_tool_call_end", call_id="m", result=flagged).result("m", "no such page")
    inner = {"type": "CommandExecution", "id": "inner", "exit_code": 3, "aggregated_output": "no"}
    log.calls("s", "exec").event("item_completed", item=inner).result("s", "Script completed")
    [run_id] = load(sqlite_store, tmp_path, log)
    expected = [message for _, message in outputs if message] + ["no such page", "Exit code 3\nno"]
    assert [error["message"] for error in failures(sqlite_store, run_id)] == expected


def test_a_broken_line_is_named_and_the_rest_of_the_session_is_stored(sqlite_store, tmp_path):
    path = written(tmp_path / "a", claude_code().lines)
    path.write_bytes(path.read_bytes().replace(b'"Looking."', b'"Looking.'))
    broken, result = import_files(sqlite_store, [path])
    assert isinstance(broken, Broken) and broken.position.startswith("line 3,")
    assert (result.calls, result.errors) == (2, 1)


def test_a_call_in_a_line_of_an_unknown_type_is_not_dropped_in_silence(sqlite_store, tmp_path):
    for log in (ClaudeCodeLog().user("Go").calls(1, "t1", "Read"), CodexLog().user("Go").calls("c1")):
        log.lines[-1]["type"] = "newer"
        broken, _ = import_files(sqlite_store, [written(tmp_path / "a", log.lines)])
        assert broken.position == f"line {len(log.lines)}"


def test_sub_agents_with_one_prompt_take_a_call_each(sqlite_store, tmp_path):
    log = (
        ClaudeCodeLog().user("Go").calls(1, "t1", "Task", prompt="Look").calls(1, "t2", "Task", prompt="Look")
    )
    for start in (10, 20):
        log.lines += ClaudeCodeLog(start=start, isSidechain=True).user("Look").lines
    _, *children = load(sqlite_store, tmp_path, log)
    assert [sqlite_store.run(child).parent.tool_call_id for child in children] == ["t1", "t2"]


def test_a_folder_is_imported_and_explained_without_a_word_of_its_other_files(sqlite_store, tmp_path):
    folder, db = tmp_path / "projects", tmp_path / "first.db"
    original = written(folder / f"shop/{'f' * 36}.jsonl", claude_code().lines)
    os.utime(original, (0, 0))
    written(folder / f"shop/{'a' * 36}.jsonl", [line | {"sessionId": "copy"} for line in claude_code().lines])
    written(folder / "shop/titles.jsonl", [{"type": "summary", "summary": "Tests", "leafUuid": "x"}])
    written(folder / "shop/sessions-index.json", [{"version": 1, "entries": []}])
    written(folder / "shop/empty.jsonl", [])
    for name in ("s1/tool-results/t1.json", "memory/MEMORY.md", ".hidden.json"):
        written(folder / "shop" / name, [[{"role": "user", "content": "no history"}]])
    result = run("import", folder, "--db", db)
    assert (result.status, result.err) == (0, "")
    assert "Imported 1 run with 2 calls and 1 error. Passed over 4 files" in result.out
    assert "Passed over 4 files" in run("import", folder, "--json", "--db", db).err
    assert "Bash: Exit code" in run("why", "--db", db).out
    assert list(import_files(sqlite_store, [folder]))[-1] == Skipped(
        file=str(folder / f"shop/{'a' * 36}.jsonl"), cause="all of it is a copy of run s1"
    )


def test_a_failed_command_is_told_by_its_code_and_the_line_that_says_most(sqlite_store, tmp_path):
    noise = "=== test session starts ===\n" + "tests/test_rate_limit.py ....\n" * 200
    key = "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7\n" * 3
    cases = [
        (1, "E   ModuleNotFoundError: No module named 'shop'", "configuration"),
        (1, "FAILED tests/test_a.py::test_timeout - assert 1 == 2", "input"),
        (2, "a.ts(1,2): error TS2322: Type 'a' is not assignable to type 'b'.", "input"),
        (128, "fatal: Authentication failed", "permission"),
        (127, "sh: 1: rg: not found", "configuration"),
        (143, "Command timed out after 2m 0s", "network"),
        (130, "^C", "cancelled"),
    ]
    log = ClaudeCodeLog().user("Go")
    for number, (code, line, _) in enumerate(cases):
        output = f"Exit code {code}\n{noise}\x1b[31m{line}\x1b[0m\n" + "1 failed" * (code < 3)
        log.calls(number, f"t{number}", "Bash", command="make").result(f"t{number}", output, True)
    load(sqlite_store, tmp_path, log.calls(9, "k", "Bash").result("k", f"Exit code 1\n{key}", True))
    *failed, leaking = of_type(sqlite_store, "s1", "tool.failed")
    assert [(event.data["error"], event.category) for event in failed] == [
        ({"exit_code": code, "message": f"Exit code {code}\n{line}"}, category)
        for code, line, category in cases
    ]
    assert noise in failed[1].data["seen"] and failed[1].facts["action"] == "fix_argument"
    assert not any("MIIE" in event.model_dump_json() for event in sqlite_store.events("s1", exact=True))


def test_a_codex_command_that_fails_after_its_call_returned_is_noted(sqlite_store, tmp_path):
    log = CodexLog().user("Go").calls("c1").result("c1", "Process running with session ID 4\n")
    [run_id] = load(sqlite_store, tmp_path, log.event("exec_command_end", call_id="c1", exit_code=3))
    assert [event.data["error"]["exit_code"] for event in of_type(sqlite_store, run_id, "x.notice")] == [3]


@pytest.mark.parametrize("spelt", [float, str])
def test_counts_that_another_program_has_respelt_still_count(sqlite_store, tmp_path, spelt):
    log = claude_code()
    for usage in (line["message"]["usage"] for line in log.lines if line["type"] == "assistant"):
        usage.update({name: spelt(count) for name, count in usage.items()})
    imported(sqlite_store, written(tmp_path / "part", log.lines[:3]))
    load(sqlite_store, tmp_path, log)
    assert tokens(sqlite_store, "s1") == [200, 49]


@pytest.mark.parametrize("cut", [2, 4])
def test_a_call_that_the_provider_ran_counts_with_its_error(sqlite_store, tmp_path, cut):
    log = ClaudeCodeLog().user("Go")
    log.block(1, {"type": "server_tool_use", "id": "w", "name": "web_search", "input": {"query": "a"}})
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    log.block(1, {"type": "web_search_tool_result", "tool_use_id": "w", "content": error}).says(1, "No luck.")
    imported(sqlite_store, written(tmp_path / "part", log.lines[:cut]))
    [result] = import_files(sqlite_store, [written(tmp_path / "whole", log.lines)])
    assert (result.calls, result.errors, sqlite_store.run("s1").status) == (1, 1, "completed")
    assert first_cause(sqlite_store, "s1").tool == "web_search"


def test_other_formats_that_follow_a_session_in_one_file_are_read(sqlite_store, tmp_path):
    history = {"type": "chat", "messages": [{"role": "user", "content": "Hi"}]}
    results = import_files(
        sqlite_store, [written(tmp_path / "a", [*claude_code().lines, *codex().lines, history])]
    )
    assert [(each.calls, each.errors) for each in results] == [(0, 0), (2, 1), (2, 1)]


def test_a_failed_command_of_version_1_has_no_exit_code(sqlite_store, tmp_path):
    log = ClaudeCodeLog().user("Go").calls(1, "t1", "Bash", command="npm test")
    load(
        sqlite_store,
        tmp_path,
        log.result("t1", "npm warn Unknown env config\nFAIL cart adds up\n1 run", True),
    )
    [failed] = of_type(sqlite_store, "s1", "tool.failed")
    assert failed.data["error"] == {
        "code": "command_failed",
        "is_result": True,
        "message": "FAIL cart adds up",
    }
    assert (failed.category, failed.facts["action"]) == ("input", "fix_argument")
