"""The reward functions, called as verl and TRL call them."""

import importlib.util
import json
import pickle
import sys
import types

import pytest
from reward_support import DOUBTFUL, PROSE, RELU, RIGHT, WRONG, recipe, replied, warm_workers  # noqa: F401

from kernelvet import UsageError
from kernelvet.adapters import verl
from kernelvet.adapters.trl import KernelReward

QUICK = {"device": "cpu", "gates": "CMP-01,INT-01"}
REPLIES = [PROSE, replied(WRONG), replied(RIGHT), DOUBTFUL]


def test_the_manuals_verl_recipe():
    config = {}
    for override in recipe("rewards.md", "verl").replace("\\", "").split():
        path, value = override.removeprefix("+").split("=")
        *above, name = path.split(".")
        table = config
        for key in above:
            table = table.setdefault(key, {})
        table[name] = json.loads(value) if value[0].isdigit() else value
    given = config["reward"]["custom_reward_function"]
    function = getattr(importlib.import_module(given["path"].removeprefix("pkg://")), given["name"])
    call = {"data_source": "kernels", "ground_truth": RELU, "extra_info": {}, **given["reward_kwargs"], **QUICK}
    results = [function(solution_str=reply, **call) for reply in REPLIES]
    rungs = ("no_build", "broken", "acc", "inconclusive")
    assert [(one["score"], one[rung]) for one, rung in zip(results, rungs)] == [(0, 1), (0.1, 1), (1, 1), (0, 1)]
    numbers = dict.fromkeys(("score", "fragile", "coverage", "speedup", *rungs), float)
    assert all({name: type(value) for name, value in one.items()} == numbers | {"feedback": str} for one in results)


def test_verl_may_load_the_file_by_its_path_and_pass_a_batch(caplog):
    spec = importlib.util.spec_from_file_location("custom_module_1", verl.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    batch = {"data_sources": ["a"] * 2, "solution_strs": REPLIES[:2], "ground_truths": [RELU] * 2, "extra_infos": []}
    results = module.compute_score(**batch, **QUICK, reward_router_address="router", lader="binary")
    assert [one["score"] for one in results] == [0, 0.1]
    assert "ignores 'lader'" in caplog.text and "router" not in caplog.text
    with pytest.raises(UsageError, match="ground_truth"):
        module.compute_score("kernels", RIGHT, None, {})


def test_the_manuals_trl_recipe_with_a_stand_in_for_the_trainer(monkeypatch):
    logged = {}

    class Trainer:
        def __init__(self, model, reward_funcs, args, train_dataset, processing_class):
            self.function, self.columns = pickle.loads(pickle.dumps(reward_funcs)), train_dataset

        def train(self):
            logs = dict.fromkeys(("log_metric", "log_extra"), logged.__setitem__)
            state = types.SimpleNamespace(global_step=3)
            given = {"prompts": [""] * 3, "completions": [*REPLIES[:2], "4"], "completion_ids": [[0]] * 3}
            self.rewards = self.function(**given, trainer_state=state, **logs, **self.columns)

    monkeypatch.setitem(sys.modules, "trl", types.SimpleNamespace(GRPOTrainer=Trainer))
    names = {"model": None, "config": None, "tokenizer": None, "dataset": {"reference": [RELU, RELU, None]}}
    exec(recipe("rewards.md", "TRL"), names)
    assert names["trainer"].rewards == [0, 0.1, None]
    assert (logged["kernelvet/broken"], logged["kernelvet_status"]) == (0.5, ["no_build", "broken", ""])


def test_of_a_conversation_the_models_last_words_count():
    def said(content, role="assistant"):
        return {"role": role, "content": content}

    conversations = [
        [said(WRONG), said("wrong", "tool"), said([{"type": "text", "text": RIGHT}]), said(None)],
        [said(WRONG), said(RIGHT, "tool")],
        [],
    ]
    assert KernelReward("task", **QUICK)(conversations, task=[RELU] * 3) == [1, 0.1, 0]


def test_each_step_has_its_own_probes():
    seen = []
    for step in (0, 1, 0):
        logs = {"trainer_state": types.SimpleNamespace(global_step=step), "log_extra": lambda _, x: seen.append(x)}
        KernelReward(**QUICK)([WRONG], reference=[RELU], **logs)
    assert seen[1] == seen[5] != seen[3]


def test_a_missing_column_is_named():
    with pytest.raises(UsageError, match="no column 'reference'; the trainer passed prompts, code"):
        KernelReward()(completions=[RIGHT], prompts=[""], code=[RELU])
