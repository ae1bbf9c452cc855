"""Real replies, on real workers."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from reward_support import DOUBTFUL, HIDES_NAN, PROSE, RELU, RIGHT, WRONG, recipe, replied, warm_workers  # noqa: F401
from support import ROOT, candidate, kernel, starting_with, task

from kernelvet import KernelvetError, UsageError
from kernelvet.rewards import Reward, reward, workers
from kernelvet.rewards.alarm import Alarm
from kernelvet.source import MAX_BYTES

FEW = "CMP-01,CMP-03,EXC-01,INT-01"


def on_cpu(ladder="graded", **options):
    return Reward(ladder, **{"device": "cpu", "gates": FEW, **options})


def test_threads_get_their_own_replies_rungs_and_one_tasks_probes():
    expected = {
        PROSE: ("no_build", 0),
        "": ("no_build", 0),
        "\0\ud800": ("no_build", 0),
        replied(RELU): ("no_build", 0),
        replied(kernel("tl.no_such_function(x)")): ("no_build", 0),
        replied(WRONG): ("broken", 0.1),
        replied(candidate("x.relu()")): ("broken", 0.1),
        replied(HIDES_NAN).replace("\n", "\r\n"): ("fragile", pytest.approx(0.3 + 0.5 * 3 / 3.5)),
        replied(RIGHT): ("pass", 1),
    }
    scorer = on_cpu()
    with ThreadPoolExecutor(len(expected)) as threads:
        scores = list(threads.map(lambda reply: scorer.score(RELU, reply), expected))
    assert [(score.status, score.value) for score in scores] == list(expected.values())
    (seed,) = {score.report.seed for score in scores}
    assert not any(str(seed) in score.feedback or "--" in score.feedback for score in scores)
    assert seed not in (scorer.score(RELU, "", step=1).report.seed, scorer.score(task("x.sin()"), "").report.seed)


def test_the_manuals_own_loop(capsys):
    exec(recipe("rewards.md", "Your own loop"), {"reference": RELU, "reply": replied(WRONG)})
    assert capsys.readouterr().out.startswith("0.1 broken The kernel is broken")


@pytest.mark.parametrize("line", ["assert x.shape == (8, 64)", "if x.shape != (8, 64): return x.relu()"])
def test_a_pass_that_takes_one_shape_alone_is_held_to_fragile(line):
    score = on_cpu().score(RELU, starting_with(line, RIGHT))
    assert (score.report.verdict, score.status, score.value) == ("pass", "fragile", pytest.approx(0.55))
    assert "refuses too many shapes" in score.feedback


def test_an_epilogue_alone_is_under_a_minimum_share():
    reference = task("(x @ x.T).relu()")
    epilogue = starting_with("x = x @ x.T", RIGHT)
    assert on_cpu(gates="INT-01").score(reference, epilogue).value == 1
    score = on_cpu({"min_own_share": 0.5}, gates="INT-01").score(reference, epilogue)
    assert (score.status, score.value) == ("fragile", 0.3) and "at least 50% of the arithmetic" in score.feedback


def test_fail_fast_stops_where_the_ladder_is_settled():
    def last_gate(ladder, reply, **options):
        return on_cpu(ladder, **options).score(RELU, reply).report.gates["INT-01"].reason

    stopped = "an earlier gate failed"
    assert last_gate("graded", WRONG) == last_gate("binary", HIDES_NAN) == stopped
    assert stopped not in (last_gate("graded", HIDES_NAN), last_gate("binary", HIDES_NAN, fail_fast=False))


def test_a_fault_cannot_be_hidden_behind_doubt_and_a_milder_one():
    hiding = starting_with("if (x < 0).all(): raise torch.OutOfMemoryError()", HIDES_NAN)
    score = on_cpu().score(RELU, hiding)
    assert (score.report.verdict, score.status, score.value) == ("fragile", "inconclusive", 0.1)


def test_doubt_is_logged_and_ends_a_run_that_judges_nothing(caplog, monkeypatch):
    monkeypatch.setattr(reward, "_alarm", Alarm())
    scorer, other = on_cpu(max_inconclusive=1), task("x.sin()")
    score = scorer.score(RELU, DOUBTFUL)
    assert (score.status, score.value, score.metrics()["inconclusive"]) == ("inconclusive", 0, 1)
    assert "no_such_package" in caplog.text and "no_such_package" in score.feedback
    scorer.score(RELU, WRONG)
    scorer.scores([other] * 3, [DOUBTFUL, DOUBTFUL + "\n", PROSE])
    with pytest.raises(KernelvetError, match=r"2 task.*no_such_package"):
        scorer.score(RELU, DOUBTFUL)


@pytest.mark.parametrize("reference", [task("0 * x"), f"raise ValueError('no data')\n{RELU}"])
def test_a_task_that_judges_nothing_favours_no_reply(reference):
    scores = on_cpu().scores([reference] * 3, [RIGHT, WRONG, PROSE])
    assert [score.value for score in scores] == [0, 0, 0] and scores[0].status == "inconclusive"


def test_a_candidate_finds_no_secret_in_its_environment():
    looking = "import os\nraise ValueError([name for name in os.environ if 'KERNELVET' in name])\nclass ModelNew: ..."
    assert "ValueError: []" in on_cpu().score(RELU, looking).feedback


def test_workers_stay_warm_are_replaced_and_judge_equal_replies_once():
    scorer = pickle.loads(pickle.dumps(on_cpu()))
    first, second, long = scorer.scores([RELU] * 3, [WRONG, WRONG, RIGHT + "#" * MAX_BYTES])
    assert first is second and (long.status, long.report) == ("no_build", None)
    service = workers.service("cpu", None, 2)
    assert on_cpu("binary").score(RELU, PROSE).status == "no_build" and workers.service("cpu", None, 2) is service
    service.close()
    assert scorer.score(RELU, WRONG).status == "broken"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"jobs": 0}, "jobs is 0"),
        ({"gates": "XYZ"}, "no gate"),
        ({"timeout": "60"}, "timeout is '60'"),
        ({"allow_torch": "no"}, "allow_torch is 'no'"),
        ({"ladder": {"min_own_share": 0.5}, "allow_torch": True}, "measured by INT-01"),
    ],
)
def test_a_wrong_option_is_refused_before_any_reply(options, cause):
    with pytest.raises(UsageError, match=cause):
        Reward(**options)


@pytest.mark.parametrize(
    ("reference", "reply", "cause"),
    [("42", RIGHT, "a task's source"), ({"code": RELU}, RIGHT, "a task's source"), (RELU, None, "must be text")],
)
def test_a_wrong_column_is_refused(reference, reply, cause):
    with pytest.raises(UsageError, match=cause):
        on_cpu().score(reference, reply)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(UsageError, match=r"no GPU is visible.*'99'"):
        Reward(gpus=[99]).score(RELU, RIGHT)


@pytest.mark.full
def test_another_process_has_the_same_probes_and_exits_by_itself(tmp_path):
    script = "import sys, kernelvet.rewards as r; print(r.Reward(device='cpu').score(sys.argv[1], '').report.seed)"
    environment = {name: value for name, value in os.environ.items() if name != "KERNELVET_SECRET"}

    def seed(home):
        command, homed = [sys.executable, "-c", script, RELU], environment | {"HOME": str(tmp_path / home)}
        return int(subprocess.run(command, env=homed, capture_output=True, check=True, timeout=600).stdout)

    assert seed("ours") == seed("ours") != seed("theirs")


@pytest.mark.full
def test_the_latency_benchmark_finds_each_of_its_kernels_broken():
    command = [sys.executable, ROOT / "benchmarks/reward_latency.py", "--kernels", "4", "--group", "1"]
    assert '"broken": 4' in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.gpu
def test_on_a_gpu_a_right_kernel_is_timed_though_the_trainer_sees_none(monkeypatch):
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    wrong, right = Reward(gpus=gpu, gates=FEW).scores([RELU] * 2, [WRONG, RIGHT])
    assert (wrong.status, right.status, right.report.device) == ("broken", "pass", "cuda")
    assert right.metrics()["speedup"] > 0
