"""A small, correct tcgen05 kernel in PTX, of which a test replaces some steps."""

from kernelvet.ptx import lint

HERE = " // here"  # marks the line that a violation must name


def descriptor(m=128, n=64, a=1, b=1, d=1, more=0):
    return f"mov.b32 %instruction, {m >> 4 << 24 | n >> 3 << 17 | b << 10 | a << 7 | d << 4 | more:#x};"


def alloc(columns=128, guard="@%warp0"):
    return f"{guard} tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [slot], {columns};"


def free(columns=128, guard="@%warp0"):
    return f"{guard} tcgen05.dealloc.cta_group::1.sync.aligned.b32 %base, {columns};"


def init(offset=0, count=1):
    return f"@%thread0 mbarrier.init.shared::cta.b64 [barriers+{offset}], {count};"


def mma(column=0, form="cta_group::1.kind::f16", guard="@%leader"):
    return f"{guard} tcgen05.mma.{form} [%base+{column}], %matrix, %matrix, %instruction, 1;"


def commit(offset=0, guard="@%leader"):
    return f"{guard} tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [barriers+{offset}];"


def wait(offset=0, mark=""):
    """As inline assembly has it: in a scope of its own, with the same names each time."""
    return f"""{{ .reg .pred done;
        again: mbarrier.try_wait.parity.shared::cta.b64 done, [barriers+{offset}], 0; {mark}
        @!done bra again; }}"""


def load(column=0, guard=""):
    return f"{guard} tcgen05.ld.sync.aligned.32x32b.x2.b32 {{%r0, %r1}}, [%mine+{column}];"


def store(column=0):
    return f"tcgen05.st.sync.aligned.32x32b.x2.b32 [%mine+{column}], {{%r0, %r1}};"


RELINQUISH = "@%warp0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
WAIT_LOAD, WAIT_STORE = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
STEPS = {
    "header": ".version 8.8\n.target sm_100a\n.address_size 64",
    "memory": """.shared .align 4 .b32 slot;
        .shared .align 8 .b64 barriers[4];
        .extern .shared .align 1024 .b8 tiles[];""",
    "entry": ".visible .entry sample(.param .u32 count)",
    "threads": ".reqntid 128",
    "start": """{
        .reg .pred %warp0, %warp1, %thread0, %leader, %maybe, %p<4>;
        .reg .b32 %n, %thread, %warp, %base, %mine, %instruction, %tile, %r<8>;
        .reg .b64 %matrix, %rd<4>;
        ld.param.u32 %n, [count];
        setp.gt.s32 %maybe, %n, 0;
        mov.u32 %thread, %tid.x;
        shr.u32 %warp, %thread, 5;
        shfl.sync.idx.b32 %warp, %warp, 0, 31, -1;
        setp.eq.u32 %warp0, %warp, 0;
        setp.eq.u32 %warp1, %warp, 1;
        setp.eq.u32 %thread0, %thread, 0;
        elect.sync _|%leader, -1;
        and.pred %leader, %leader, %warp0;""",
    "alloc": alloc(),
    "relinquish": RELINQUISH,
    "init": init(),
    "base": "bar.sync 0;\nld.shared.b32 %base, [slot];",
    "lanes": "mad.lo.u32 %mine, %warp, 0x200000, %base;",
    "fill": "mov.u32 %tile, tiles;\nmad.lo.u32 %r2, %thread, 16, %tile;\nst.shared.b32 [%r2], %n;",
    "fence": "fence.proxy.async;\nbar.sync 0;",
    "address": "bfe.u32 %r3, %tile, 4, 14;\ncvt.u64.u32 %rd0, %r3;",
    "matrix": "or.b64 %matrix, %rd0, 0x4000404000000000;",
    "descriptor": descriptor(),
    "store": f"{store()}\n{WAIT_STORE}\nbar.sync 0;",
    "mma": mma(),
    "commit": commit(),
    "wait": wait(),
    "load": f"{load()}\n{WAIT_LOAD}",
    "finish": "bar.sync 0;",
    "free": free(),
    "end": "ret;\n}",
}


def sample(**steps):
    assert steps.keys() <= STEPS.keys()
    return "\n".join({**STEPS, **steps}.values()) + "\n"


def found(ptx, shared_bytes=0):
    return [(violation.rule, violation.line) for violation in lint(ptx, shared_bytes)]


def marked(ptx):
    return [number for number, line in enumerate(ptx.split("\n"), 1) if HERE in line]
