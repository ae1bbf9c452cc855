"""The same kernel is judged the same however it is spelt, and no text makes the lint raise."""

import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tcgen05_support import HERE, STEPS, WAIT_LOAD, alloc, commit, found, load, marked, mma, sample, wait

from kernelvet import UsageError
from kernelvet.ptx import lint

FAULTY = sample(wait="", load=f"{load()}{HERE}\n{WAIT_LOAD}")
SPELLINGS = {
    "CRLF": lambda ptx: ptx.replace("\n", "\r\n"),
    "BOM": lambda ptx: "\ufeff" + ptx,
    "tabs": lambda ptx: ptx.replace(" ", "\t "),
    "spaces in addresses": lambda ptx: re.sub(r"\[(%\w+)\+(\d+)\]", r"[ \1 + \2 ]", ptx),
    "line comments": lambda ptx: ptx.replace("\n", f' // }} " /* {alloc(7)}\n'),
    "block comments": lambda ptx: ptx.replace(", ", f", /* }}; // {alloc(7)} */ "),
    "strings": lambda ptx: ptx.replace("bar.sync 0;", '.pragma "}; // /*"; bar.sync 0;'),
    "nested scopes": lambda ptx: ptx.replace("bar.sync 0;", "{{ .reg .b32 %mine; mov.b32 %mine, 999; }} bar.sync 0;"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_changes_nothing(spelling):
    assert found(SPELLINGS[spelling](sample())) == []
    assert found(SPELLINGS[spelling](FAULTY)) == [("mma-wait", *marked(FAULTY))]


def test_a_repeated_label_belongs_to_its_scope():
    """If the second `bra over` went to the first `over`, the load could not be reached."""
    ptx = sample(mma=f"{{ bra over; over: }}\n{mma()}", wait="{ bra over; over: }", load=load() + HERE)
    assert found(ptx) == [("mma-wait", *marked(ptx))]


def test_an_indirect_branch_sends_each_warp_its_own_way():
    def dispatch(table):
        return sample(alloc=f"ways: .branchtargets {table};\nbrx.idx %warp, ways;\nyes: {alloc(guard='')}\nno:")

    assert found(dispatch("yes, no, no, no")) == []
    assert [rule for rule, _ in found(dispatch("yes, no, yes, no"))] == ["alloc-warps"]


def test_each_kernel_of_a_module_is_judged_alone():
    second = sample(
        header="/* two\nlines */", memory="", entry=".entry second(.param .u32 count)", alloc=alloc(96) + HERE
    )
    unused = ".shared .b8 unused[999999];\n.extern .func (.param .b32 status) vprintf(.param .b64 a, .param .b64 b);\n"
    ptx = sample() + unused + second.replace("cta_group::1", "cta_group::2")
    assert [(v.kernel, v.rule, v.line) for v in lint(ptx)] == [("second", "alloc-size", *marked(ptx))]


def test_the_source_line_is_named():
    ptx = sample(alloc=f".loc 2 31 4\n{alloc(96)}{HERE}") + '.file 1 "other.py"\n.file 2 "/some//where/matmul.py"\n'
    (violation,) = lint(ptx)
    assert str(violation).startswith(f"alloc-size at PTX line {marked(ptx)[0]} (matmul.py:31): tcgen05.alloc of 96")


def test_a_fault_is_found_at_the_end_of_a_long_kernel():
    turn = "\n".join([mma(), commit(), wait(), STEPS["load"], *["add.u32 %r6, %r6, 1;"] * 44, ""])
    ptx = sample(mma=turn * 400 + mma(), wait="", load=f"{load()}{HERE}")
    assert ptx.count("\n") > 20_000
    assert found(ptx) == [("mma-wait", *marked(ptx))]


def test_a_long_chain_of_definitions_does_not_exhaust_the_stack():
    chain = "mov.u32 %r4, 128;\n" + "@%maybe add.u32 %r4, %r4, 0;\n" * 3000
    assert found(sample(alloc=chain + alloc("%r4"))) == []


@pytest.mark.parametrize(
    "piece", ["{", "}", "/*", '"', "[", "(", ".entry ", ".func (", ".shared ", "@", "a:", " ", "9"]
)
def test_endless_repetition_finds_nothing(piece):
    assert lint(piece * 50_000) == []
    assert {violation.rule for violation in lint(sample(end=piece * 50_000))} == set()


@pytest.mark.parametrize("name", sorted(set(re.findall(r"(?:tcgen05|mbarrier)\.\w+", sample()))))
def test_an_unknown_instruction_that_begins_like_a_known_one(name):
    assert all(violation.kernel == "sample" for violation in lint(sample().replace(name, f"{name}x")))


WORDS = re.findall(r"\s+|[\w%]+|.", sample())
ODD = st.sampled_from([*sorted(set(WORDS)), "", "-1", "08", "9" * 30, "\0", "٣", "pred", "b8", "call", "brx.idx"])


@pytest.mark.parametrize("examples", [150, pytest.param(5000, marks=pytest.mark.full)])
def test_damaged_text_is_answered(examples):
    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.integers(0, len(WORDS) - 1), ODD), max_size=6))
    def fuzz(changes):
        words = list(WORDS)
        for position, word in changes:
            words[position] = word
        ptx = "".join(words)
        assert all(1 <= violation.line <= ptx.count("\n") + 1 and violation.message for violation in lint(ptx))

    fuzz()


@pytest.mark.parametrize(
    ("arguments", "complaint"), [((b"",), "ptx is of type bytes"), (("", -1), "is -1"), (("", 1.5), "is 1.5")]
)
def test_bad_arguments_are_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        lint(*arguments)


def test_it_needs_neither_torch_nor_triton():
    code = "import sys, kernelvet.ptx; sys.exit('torch' in sys.modules or 'triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
