"""The tasks, the trainer and the record of a run."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recurrence_support import DELTA_RULES, MEMBERS
from support import DEVICES

from gatedscan.training import memory, tasks
from gatedscan.training.options import Options
from gatedscan.training.runs import Run
from gatedscan.training.trainer import Trainer, count_parameters

SMALL = {"steps": 4, "batch": 2, "length": 12, "width": 16, "depth": 1, "heads": 1, "head_size": 8}


def small(member="gdn", task="text", device="cpu", **given):
    return Options.choose(member, task, device, **SMALL | given)


@pytest.fixture
def brief_evaluation(monkeypatch):
    monkeypatch.setattr("gatedscan.training.trainer._HELD_OUT_BATCHES", 2)


@given(st.integers(1, 20), st.integers(0, 200), st.integers(0, 99))
def test_text_is_windows_of_the_file_and_none_of_them_is_both_trained_on_and_held_out(
    tmp_path_factory, length, spare, seed
):
    path, size = tmp_path_factory.getbasetemp() / "counting", 2 * (length + 1) + spare
    path.write_bytes(bytes(range(size)))
    task, seen = tasks.Text(path, length), []
    for held_out in (False, True):
        tokens, targets = task.draw(4000, np.random.default_rng(seed), held_out)
        assert torch.equal(tokens, tokens[:, :1] + torch.arange(length)) and torch.equal(targets, tokens + 1)
        seen += torch.cat([tokens, targets]).unique().tolist()
    assert seen == list(range(size))


def test_a_huge_file_is_not_read_whole(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**40)
    assert not tasks.Text(tmp_path / "sparse", 64).draw(3, np.random.default_rng(0), held_out=True).tokens.any()


def test_the_default_text_has_no_paragraph_twice():
    paragraphs = tasks.Text(None, 64).manual.split(b"\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@given(st.integers(1, tasks.SYMBOLS), st.integers(0, 99))
def test_recall_asks_once_for_each_key_and_shows_no_answer(pairs, seed):
    tokens, targets = tasks.Recall(3 * pairs).draw(3, np.random.default_rng(seed))
    for row, wanted in zip(tokens.tolist(), targets.tolist()):
        shown, asked = dict(zip(row[: 2 * pairs : 2], row[1 : 2 * pairs : 2])), row[2 * pairs :]
        assert len(shown) == pairs and sorted(asked) == sorted(shown)
        assert pairs < 12 or asked != list(shown)
        assert wanted == [tasks.NO_TARGET] * 2 * pairs + [shown[key] for key in asked]
        assert max(shown) < min(shown.values()) <= max(shown.values()) < tasks.Recall.vocabulary


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(("member", "task"), list(zip(MEMBERS, ["text", "recall"] * 3)))
def test_a_seed_decides_every_bit(member, task, place, brief_evaluation):
    def outcome(seed):
        torch.rand(1)
        found = Run(small(member, task, place, seed=seed), sample=False).train()
        assert found["status"] == "finished"
        return found["losses"], found["held_out"], found["weights_sha256"]

    first, again, other = map(outcome, (7, 7, 8))
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other))


def test_training_leaves_torch_as_it_was(brief_evaluation):
    state = torch.get_rng_state()
    Run(small()).train()
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize("member", MEMBERS)
def test_every_member_learns_that_a_byte_repeats(member, tmp_path):
    """As in "c-C". A model that cannot see past the dash gets no loss under 1.38; the best is 0.74."""
    letters = np.random.default_rng(0).choice(list("abcdefgh"), 3000)
    (tmp_path / "twice").write_text("".join(f"{letter}-{letter.upper()}" for letter in letters))
    options = small(member, steps=70, batch=8, length=16, learning_rate=0.03)
    trainer = Trainer(options, tasks.Text(tmp_path / "twice", options.length))
    losses = [trainer.step() for _ in range(options.steps)]
    assert losses[0] > 5 and np.mean(losses[-5:]) < 1.1


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_a_step_that_is_not_finite_changes_no_weight(spoilt):
    trainer = Trainer(small(), tasks.Text(None, 12))
    before = trainer.digest()
    if spoilt == "loss":
        trainer.model.head.register_forward_hook(lambda module, inputs, logits: logits * math.nan)
    else:
        trainer.model.head.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(FloatingPointError, match=f"the {spoilt} is nan"):
        trainer.step()
    assert trainer.digest() == before


def test_the_speed_leaves_out_the_first_step_and_the_evaluations(monkeypatch):
    now = [0.0]

    def taking(seconds, result):
        def work(trainer):
            now[0] += next(seconds)
            return result

        return work

    monkeypatch.setattr("gatedscan.training.runs.time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(Trainer, "step", taking(iter([100, 1, 2, 3]), 1.0))
    monkeypatch.setattr(Trainer, "evaluate", taking(iter([50] * 5), {}))
    assert Run(small(), sample=False).train()["tokens_per_second"] == 3 * 2 * 12 / 6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("member", ["linear_attn", "gdn", "gla"])
def test_the_memory_that_a_run_is_refused_for_is_really_needed(member, dtype):
    options, kept = small(member, batch=4, length=128, head_size=32, dtype=dtype), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Trainer(options, tasks.Text(None, 128)).step()
    assert 0.25 < memory.least_bytes(options, count_parameters(options, 256), 256) / sum(kept.values()) <= 1


@pytest.mark.full
@pytest.mark.parametrize("member", DELTA_RULES)
def test_the_delta_rules_solve_recall_at_the_default_size(member):
    scores = Run(Options.choose(member, "recall", "cpu")).train()["held_out"]
    assert scores[0]["accuracy"] < 0.03 and scores[-1]["accuracy"] >= 0.99


@pytest.mark.full
@pytest.mark.parametrize("member", MEMBERS)
def test_the_defaults_predict_text_better_than_pairs_of_bytes_can(member):
    run = Run(Options.choose(member, device="cpu"))
    held_out = np.frombuffer(run.task.manual[run.task.split :], np.uint8)
    counts = np.zeros((256, 256))
    np.add.at(counts, (held_out[:-1], held_out[1:]), 1)  # The baseline is even fitted to what is held out.
    baseline = -np.log(counts[held_out[:-1], held_out[1:]] / counts.sum(1)[held_out[:-1]]).mean()
    assert run.train()["held_out"][-1]["loss"] < baseline - 0.2
