"""Each rule names the line of a fault, and is silent on correct kernels that look much like it."""

import re
import subprocess

import pytest
from support import ROOT
from tcgen05_support import (
    HERE,
    RELINQUISH,
    STEPS,
    WAIT_LOAD,
    WAIT_STORE,
    alloc,
    commit,
    descriptor,
    found,
    free,
    init,
    load,
    marked,
    mma,
    sample,
    store,
    wait,
)

from kernelvet.ptx import lint

LOAD_HERE = f"{load()}{HERE}\n{WAIT_LOAD}"
MMA_HERE = mma() + HERE
ARRIVE = "mbarrier.arrive.shared::cta.b64 _, [barriers+8];"
TURN = "sub.s32 %n, %n, 1;\nsetp.gt.s32 %p1, %n, 0;\n@%p1 bra top;"
UNKNOWN_ADDRESS = "bfe.u32 %r3, %n, 4, 14;\ncvt.u64.u32 %rd0, %r3;"


def target(name):
    return STEPS["header"].replace("sm_100a", name)


def described(form="cta_group::1.kind::f16", mark=HERE, **fields):
    return {"descriptor": descriptor(**fields), "mma": mma(form=form) + mark}


def roles(issuer, readers):
    """Warp specialisation: the first warp multiplies in a loop, and the others read."""
    return {
        "init": f"{init()}\n{init(8, 96)}",
        "mma": f"@!%warp0 bra read;\ntop:\n{issuer}\n{TURN}\nbra last;",
        "commit": f"read:\n{readers}\n@%maybe bra read;",
        "wait": "last:",
        "load": "",
    }


FAULTS = [
    ("target", {"header": target("sm_100"), "alloc": alloc() + HERE}),
    ("target", {"header": target("sm_120a"), "alloc": alloc() + HERE}),
    ("cta-group", {"commit": commit().replace("::1", "::2") + HERE}),
    ("whole-warp", {"alloc": alloc(guard="@%thread0") + HERE}),
    ("whole-warp", {"free": f"@!%leader bra over;\n{free(guard='')}{HERE}\nover:"}),
    ("whole-warp", {"load": f"setp.lt.u32 %p0, %thread, 48;\n{load(guard='@%p0')}{HERE}\n{WAIT_LOAD}"}),
    ("whole-warp", {"threads": "", "alloc": alloc(guard="@%thread0") + HERE}),
    ("alloc-size", {"alloc": alloc(96) + HERE}),
    ("alloc-size", {"alloc": f"mov.u32 %r4, 256;\nshl.b32 %r4, %r4, 2;\n{alloc('%r4')}{HERE}"}),
    ("alloc-size", {"free": free(16) + HERE}),
    ("alloc-warps", {"alloc": alloc(guard="") + HERE, "free": free(guard="")}),
    ("alloc-total", {"alloc": f"{alloc(512)}\n{alloc(32)}{HERE}", "free": f"{free(512)}\n{free(32)}"}),
    ("alloc-order", {"alloc": f"{alloc(64)}\n{alloc(128)}{HERE}", "free": f"{free(64)}\n{free(128)}"}),
    ("alloc-after-relinquish", {"alloc": RELINQUISH, "relinquish": alloc() + HERE}),
    ("alloc-after-relinquish", {"alloc": f"top:\n{alloc()}{HERE}", "free": f"{free()}\n{TURN}"}),
    ("alloc-missing", {"alloc": "", "store": f"{store()}{HERE}\n{WAIT_STORE}"}),
    ("alloc-leak", {"alloc": alloc() + HERE, "free": ""}),
    ("alloc-leak", {"free": f"@%maybe ret;{HERE}\n{free()}"}),
    ("alloc-leak", {"free": f"@%maybe bra over;{HERE}\n{free()}\nover:"}),
    ("alloc-leak", {"free": free(64), "end": f"ret;{HERE}\n}}"}),
    ("dealloc-excess", {"free": f"{free()}\n{free()}{HERE}"}),
    ("dealloc-excess", {"free": free(256) + HERE}),
    ("dealloc-barrier", {"finish": "", "free": free() + HERE}),
    ("tmem-bounds", {"load": f"{load(127)}{HERE}\n{WAIT_LOAD}"}),
    ("tmem-bounds", described(n=136)),
    ("tmem-lanes", {"lanes": "add.u32 %mine, %base, 0x200000;", "store": "", "load": LOAD_HERE}),
    ("mma-shape", described(m=32)),
    ("mma-shape", described(m=256)),
    ("mma-shape", described(n=0)),
    ("mma-shape", described("cta_group::1.kind::i8", n=40, d=2)),
    ("mma-shape", described("ws.cta_group::1.kind::f16", n=32)),
    ("mma-types", described(a=2)),
    ("mma-types", described(d=0)),
    ("mma-types", described("cta_group::1.kind::tf32")),
    ("mma-types", described("cta_group::1.kind::i8")),
    ("mma-reserved", described(more=1 << 23)),
    ("mma-reserved", described("cta_group::1.kind::i8", d=2, more=1 << 13)),
    ("shared-descriptor", {"matrix": "or.b64 %matrix, %rd0, 0x4000004000000000;", "mma": MMA_HERE}),
    ("shared-descriptor", {"matrix": "or.b64 %matrix, %rd0, 0x4020404000000000;", "mma": MMA_HERE}),
    (
        "shared-descriptor",
        {"address": UNKNOWN_ADDRESS, "matrix": "add.s64 %matrix, %rd0, 0x6000404000000000;", "mma": MMA_HERE},
    ),
    ("mbarrier-count", {"init": init(count=0) + HERE}),
    ("mbarrier-count", {"init": init(count=2**20) + HERE}),
    ("mbarrier-init", {"init": "", "commit": commit() + HERE}),
    ("mbarrier-init", {"wait": wait(8, HERE)}),
    ("mbarrier-init", {"init": "", "commit": f"{commit()}{HERE}\n{init()}"}),
    ("mma-commit", {"commit": "", "load": LOAD_HERE}),
    ("mma-commit", {"commit": commit(guard="@%warp1"), "load": LOAD_HERE}),
    ("mma-wait", {"wait": "", "load": LOAD_HERE}),
    ("mma-wait", {"wait": "bar.sync 0;", "load": f"{LOAD_HERE}\n{wait()}"}),
    ("mma-wait", {"commit": wait(), "wait": commit(), "load": LOAD_HERE}),
    ("mma-wait", {"wait": "", "load": "", "free": free() + HERE}),
    ("mma-wait", {"mma": f"@!%maybe bra over;\ntop:\n{mma()}", "wait": f"{TURN}\nover:", "load": LOAD_HERE}),
    ("st-wait", {"store": f"{store()}\nbar.sync 0;", "mma": MMA_HERE}),
    ("st-wait", {"store": f"{store()}\n{WAIT_LOAD}\n{load(1)}{HERE}\n{WAIT_LOAD}"}),
    ("st-wait", roles(f"{wait(8)}\n{MMA_HERE}\n{commit()}", f"{store()}\n{ARRIVE}\n{wait()}")),
    ("ld-wait", {"store": f"{load()}\nbar.sync 0;", "mma": MMA_HERE}),
    ("ld-wait", roles(f"{MMA_HERE}\n{commit()}\n{wait(8)}", f"{wait()}\n{load()}\n{ARRIVE}")),
    ("proxy-fence", {"fence": "bar.sync 0;", "mma": MMA_HERE}),
]

CORRECT = {
    "as it stands": {},
    "a family target": {"header": target("sm_103f")},
    "the launch sets the block's size": {"threads": ""},
    "one warp may be the whole block": {"threads": "", "alloc": alloc(guard=""), "free": free(guard="")},
    "a block of two dimensions": {
        "threads": ".reqntid 32, 4",
        "start": STEPS["start"].replace(
            "%tid.x;", "%tid.x;\nmov.u32 %r5, %tid.y;\nmad.lo.u32 %thread, %r5, 32, %thread;"
        ),
    },
    "a size that is not known": {"alloc": alloc("%n"), "free": free("%n")},
    "a register that held a bad size": {"alloc": f"mov.u32 %r4, 96;\nadd.u32 %r4, %r4, 32;\n{alloc('%r4')}"},
    "an allocation in dead code": {"alloc": f"{alloc()}\nsetp.gt.u32 %p0, %thread, 127;\n{alloc(512, '@%p0')}"},
    "all 512 columns, in two parts": {"alloc": f"{alloc(256)}\n{alloc(256)}", "free": f"{free(256)}\n{free(256)}"},
    "512 columns twice, in turn": {
        "alloc": alloc(512),
        "relinquish": "",
        "free": "\n".join([free(512), alloc(512), free(512)]),
    },
    "allocated on each turn": {
        "alloc": f"top:\n{alloc()}",
        "relinquish": "",
        "free": f"{free()}\n{TURN}\n{RELINQUISH}",
    },
    "allocated on the first turn": {
        "alloc": f"mov.u32 %r4, 0;\ntop:\nsetp.ne.u32 %p2, %r4, 0;\n@%p2 bra over;\n{alloc()}",
        "relinquish": f"{RELINQUISH}\nover:\nadd.u32 %r4, %r4, 1;\n{TURN}",
    },
    "allocated and freed on one condition": {
        "alloc": f"@!%maybe bra over;\n{alloc()}\nover:",
        "free": f"@!%maybe ret;\n{free()}",
    },
    "either of two sizes": {
        "alloc": f"@%maybe bra big;\n{alloc(256)}\nbra on;\nbig: {alloc(512)}\non:",
        "free": f"@%maybe bra other;\n{free(256)}\nret;\nother: {free(512)}",
    },
    "an exit before allocating": {"alloc": f"@%maybe ret;\n{alloc()}"},
    "the other warps exit early": {"free": f"@!%warp0 ret;\n{free(guard='')}"},
    "a trap need not free": {"free": f"@%maybe trap;\n{free()}"},
    "only the warp that frees has read": {"load": f"{load(guard='@%warp0')}\n{WAIT_LOAD}", "finish": ""},
    "another warp frees": {"free": free(guard="@%warp1")},
    "a function frees": {
        "memory": STEPS["memory"]
        + f"\n.func tidy() {{ .reg .b32 %base; ld.shared.b32 %base, [slot]; {free(guard='')} }}",
        "free": "@%warp0 call tidy, ();",
    },
    "the last columns": {"load": f"{load(126)}\n{WAIT_LOAD}", **described(n=128, mark="")},
    "lanes left to the hardware": {"lanes": "mov.u32 %mine, %base;"},
    "an unknown warp reads its lanes": {
        "load": f"setp.eq.u32 %p0, %warp, %n;\nadd.u32 %mine, %base, 0x200000;\n{load(guard='@%p0')}\n{WAIT_LOAD}"
    },
    "the smallest MMA": described(m=64, n=8, mark=""),
    "f16 into f16, transposed and negated": described(a=0, b=0, d=0, more=0b1111 << 13, mark=""),
    "tf32": described("cta_group::1.kind::tf32", a=2, b=2, mark=""),
    "saturated integers": described("cta_group::1.kind::i8", n=24, d=2, more=8, mark=""),
    "mixed narrow floats": described("cta_group::1.kind::f8f6f4", a=0, b=5, mark=""),
    "weight-stationary": described("ws.cta_group::1.kind::f16", m=32, mark=""),
    "descriptors that are not known": {
        "descriptor": "mov.b32 %instruction, %n;",
        "matrix": "mov.b64 %matrix, {%n, %n};",
    },
    "an unknown address": {"address": UNKNOWN_ADDRESS, "matrix": "add.s64 %matrix, %rd0, 0x4000404000000000;"},
    "the largest count": {"init": f"{init()}\n{init(8, 2**20 - 1)}"},
    "barriers initialised in a loop": {
        "init": f"mov.u32 %r4, barriers;\ntop:\n{init().replace('barriers', '%r4')}\nadd.u32 %r4, %r4, 8;\n{TURN}",
        "commit": commit(16),
        "wait": wait(16),
    },
    "a barrier for each lane": {
        "init": "mov.u32 %r4, barriers;\nmad.lo.u32 %r4, %thread, 8, %r4;\nsetp.lt.u32 %p0, %thread, 4;\n"
        "@%p0 mbarrier.init.shared::cta.b64 [%r4], 1;",
        "commit": commit(24),
        "wait": wait(24),
    },
    "other columns are read meanwhile": {"wait": f"{load(64)}\n{WAIT_LOAD}\n{wait()}"},
    "other columns are stored meanwhile": {"store": store(64), "load": f"{WAIT_STORE}\n{STEPS['load']}"},
    "MMA and wait on one condition": {
        "mma": f"@!%maybe bra over;\n{mma()}",
        "wait": f"over:\n@!%maybe bra on;\n{wait()}\non:",
    },
    "a commit on the last turn": {
        "mma": f"top:\n{mma()}\nsetp.eq.s32 %p2, %n, 1;\nand.pred %p2, %p2, %leader;",
        "commit": f"{commit(guard='@%p2')}\n{TURN}",
    },
    "another warp waits for all": {"wait": f"@!%warp1 bra over;\n{wait()}\nover:\nbar.sync 0;"},
    "warp-specialised": roles(f"{mma()}\n{commit()}\n{wait(8)}", f"{wait()}\n{load()}\n{WAIT_LOAD}\n{ARRIVE}"),
    "a store beside the operands": {"fill": "mov.u32 %tile, tiles;\nst.shared.b32 [%tile+32768], %n;", "fence": ""},
}


@pytest.mark.parametrize(("rule", "steps"), FAULTS, ids=[rule for rule, _ in FAULTS])
def test_a_fault_is_named_with_its_line(rule, steps):
    ptx = sample(**steps)
    (line,) = marked(ptx)
    assert found(ptx) == [(rule, line)]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_passes(name):
    assert lint(sample(**CORRECT[name])) == []


def test_an_mma_that_its_own_warp_never_commits():
    ptx = sample(**{**roles(MMA_HERE, f"{wait()}\n{load()}\n{WAIT_LOAD}"), "free": free(guard="@%warp1")})
    assert found(ptx) == [("mma-commit", *marked(ptx))]


@pytest.mark.parametrize(("m", "n", "valid"), [(256, 16, True), (128, 128, True), (64, 64, False), (256, 24, False)])
def test_a_pair_of_blocks_has_other_shapes(m, n, valid):
    ptx = sample(**described(m=m, n=n)).replace("cta_group::1", "cta_group::2")
    assert found(ptx) == ([] if valid else [("mma-shape", *marked(ptx))])


@pytest.mark.parametrize(
    ("kind", "fields", "rules"),
    [
        ("mxf8f6f4", {"a": 0, "b": 5, "d": 3}, []),
        ("mxf4", {"d": 2}, []),
        ("mxf4", {"d": 0, "m": 256}, ["mma-shape"]),
        ("mxf4nvf4", {"d": 0, "a": 5}, ["mma-types"]),
        ("mxf4", {"d": 0, "more": 1 << 15 | 1 << 23}, ["mma-reserved"]),
    ],
)
def test_block_scaled_kinds_have_other_fields(kind, fields, rules):
    scaled = mma(form=f"cta_group::1.kind::{kind}.block_scale").replace(", 1;", ", [%base+64], [%base+96], 1;")
    ptx = sample(descriptor=descriptor(**{"more": 1 << 23, **fields}), mma=scaled)
    assert [rule for rule, _ in found(ptx)] == rules


def test_a_stub_for_another_architecture_may_be_a_trap():
    stub = STEPS["header"] + "\n.entry stub() .maxntid 128 { trap; }"
    assert found(stub) == []
    assert found(stub.replace("maxntid", "reqntid")) == [("alloc-total", 4)]


def test_static_and_dynamic_shared_memory_count_together():
    ptx = sample(entry=STEPS["entry"] + HERE)
    static = 4 + 4 * 8
    assert found(ptx, 232_448 - static) == []
    assert found(ptx, 232_449 - static) == [("shared-memory", *marked(ptx))]


def test_the_manual_lists_exactly_the_rules_that_are_tested():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "tcgen05-rules.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted({rule for rule, _ in FAULTS} | {"shared-memory"})


@pytest.mark.full
@pytest.mark.parametrize("name", CORRECT)
def test_the_correct_kernels_are_real_ptx(name, tmp_path):
    import triton

    ptx = sample(**CORRECT[name])
    (tmp_path / "sample.ptx").write_text(ptx)
    arch = re.search(r"sm_\w+", ptx)[0]
    command = [triton.knobs.nvidia.ptxas_blackwell.path, f"-arch={arch}", "sample.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
