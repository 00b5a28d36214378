"""The rules of docs/reference/architecture.md that the import contracts cannot state."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

import slurm_gpuhealth
from slurm_gpuhealth.model.incidents import Incident
from slurm_gpuhealth.node.runtime import memos, tasks

ROOT = Path(slurm_gpuhealth.__file__).parent
# Other values have a field of these names too.
SHARED_NAMES = {"id", "boot_id", "reason", "opened", "faults", "mig"}


def callers(is_wanted):
    """The file and the function of each such call of a method."""
    return {
        (str(path.relative_to(ROOT)), function.name)
        for path in ROOT.rglob("*.py")
        if not {"sim", "export"} & set(path.parts)
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and is_wanted(call)
    }


def test_only_the_transitions_change_an_incident():
    def changes_an_incident(call):
        names_one = any(word in ast.unparse(call.func.value) for word in ("incident", "open_or_new"))
        sets_its_field = {keyword.arg for keyword in call.keywords} & set(Incident._fields) - SHARED_NAMES
        return call.func.attr == "_replace" and (names_one or sets_its_field)

    assert {file for file, _ in callers(changes_an_incident)} == {"policy/transitions.py"}


def test_one_function_resumes_a_node():
    resumers = callers(lambda call: call.func.attr == "resume" and "drains" in ast.unparse(call.func.value))
    assert resumers == {("node/incident/manager.py", "return_to_service")}


def test_the_incident_manager_does_not_take_the_lock_of_the_extra_field_which_comes_before_its_own():
    takers = callers(lambda call: call.func.attr == "lock" and "cause-look" in ast.unparse(call))
    assert takers == {("node/telemetry/extra_field.py", "write"), ("node/incident/common_cause.py", "look")}


def test_one_function_undoes_the_drain_that_our_own_step_caused():
    assert callers(lambda call: call.func.attr == "undo_prolog_drain") == {("fleet/prolog_drain.py", "_undo")}


def test_only_the_incident_manager_stores_an_incident():
    storers = callers(lambda call: call.func.attr == "commit" and any(k.arg == "incident" for k in call.keywords))
    assert {file for file, _ in storers} == {"node/incident/manager.py"}


@pytest.mark.parametrize("task", tasks.ALL, ids=lambda task: task.name)
def test_each_task_has_a_module_that_runs_it(task):
    module = import_module(f"slurm_gpuhealth.{task.module}")
    main = Path(module.__file__.replace("__init__", "__main__")).read_text()
    (constant,) = (name for name, value in vars(tasks).items() if value is task)
    assert f"run_task(tasks.{constant}," in main


def test_no_two_memos_share_a_name():
    names = [memo.name for memo in vars(memos).values() if isinstance(memo, memos.Memo)]
    assert len(names) == len(set(names)) > 0
