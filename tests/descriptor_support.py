"""Finds two miscompilations: LLVM's leaking pairs, and shared-memory descriptors that ptxas built from garbage.

ptxas 12.8 can fold descriptor arithmetic into a register that it never writes. This follows the first thread's integer
registers through the machine code, taking each loop twice. A sound descriptor comes out as a known number.
"""

import re
import subprocess
import tempfile

import triton

_WORD = 2**32 - 1
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+) ?(.*?) ?;")
_REGISTER = re.compile(r"(U?R)(\d+)")


def leaking_pairs(ptx):
    """Pairs of 32-bit integers in one register, whose low one LLVM let overflow into the high one."""
    wide = set(re.findall(r"mul\.wide\.[su]32\s+(%rd\d+),", ptx))
    packed = {both for both, *parts in re.findall(r"\bor\.b64\s+(%rd\d+), (\S+), (\S+);", ptx) if wide & set(parts)}
    return sorted(packed & set(re.findall(r"mov\.b64\s+\{[^}]*\}, (%rd\d+);", ptx)))


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def _instructions(sass):
    """In order, with the body of each loop repeated. The code after the last exit only retries waits."""
    lines = [(int(at, 16), op, rest.split(", ")) for at, op, rest in _LINE.findall(sass.replace(".reuse", ""))]
    end = max(address for address, op, _ in lines if op == "EXIT")
    for line in (line for line in lines if line[0] <= end):
        yield line
        if line[1] == "BRA":
            yield from (earlier for earlier in lines if int(line[2][-1], 16) <= earlier[0] < line[0])


def _following(register, count):
    kind, number = _REGISTER.fullmatch(register).groups()
    return [f"{kind}{int(number) + i}" for i in range(count)]


def _lop3(a, b, c, table):
    return sum((table >> ((a >> i & 1) << 2 | (b >> i & 1) << 1 | c >> i & 1) & 1) << i for i in range(32))


_MULTIPLY_ADDS = ("IMAD", "IMAD.MOV", "IMAD.MOV.U32", "IMAD.U32", "IMAD.SHL.U32", "IMAD.IADD")
_RULES = {
    **dict.fromkeys(("MOV", "MOV.SPILL", "R2UR", "R2UR.FILL", "R2UR.BROADCAST", "S2R", "S2UR"), lambda a: a),
    **dict.fromkeys(_MULTIPLY_ADDS, lambda a, b, c: a * b + c),
    **dict.fromkeys(("IADD3", "VIADD"), lambda *terms: sum(terms)),
    "IADD3.X": lambda a, b, c, *carries: a + b + c,  # The low word of a descriptor never carries.
    "IMAD.X": lambda a, b, c, *carries: a * b + c,
    "LEA": lambda a, b, shift: (a << shift) + b,
    "LEA.HI": lambda low, b, high, shift: ((high << 32 | low) << shift >> 32) + b,
    "LOP3.LUT": lambda a, b, c, table, _: _lop3(a, b, c, table),
    "SGXT.U32": lambda a, bits: a & ((1 << bits) - 1),
    "SHF.R.U32.HI": lambda _, shift, a: a >> shift,
    "SHF.L.U32": lambda a, shift, _: a << shift,
    "SHFL.IDX": lambda a, *_: a,
    "SEL": lambda a, b, _: a,  # It picks a pipeline stage, and any stage will do.
}


def _descriptor_registers(op, operands):
    """Two for each operand that is in shared memory."""
    found = {i: _REGISTER.search(text)[0] for i, text in enumerate(operands) if text.startswith("gdesc")}
    if op.startswith("TCHMMA"):
        return [name for first in found.values() for name in _following(first, 2)]
    ((index, first),) = found.items()
    return _following(first, 4)[0 if index == 1 else 2 :]


def bad_descriptors(sass):
    """The addresses of those instructions."""
    known, bad = {"RZ": 0, "URZ": 0, "SR_CgaCtaId": 0, "SR_TID.X": 0}, set()

    def value(text, words=1):
        if re.fullmatch(r"-?0x\w+", text):
            return int(text, 16) % (1 << 32 * words)
        if text[0] in "-~":
            found = value(text[1:], words)
            return None if found is None else (-found - (text[0] == "~")) % (1 << 32 * words)
        if words == 2 and _REGISTER.fullmatch(text):
            low, high = map(known.get, _following(text, 2))
            return None if None in (low, high) else high << 32 | low
        return 0 if re.fullmatch(r"!?U?P\w", text) else known.get(text)

    for address, op, operands in _instructions(sass):
        op = op[1:] if op.startswith("U") else op
        if op.startswith(("HGMMA", "TCHMMA")):
            words = [known.get(name) for name in _descriptor_registers(op, operands)]
            fixed = 0x4000 if op.startswith("TCHMMA") else 0  # between the stride and the swizzle
            if None in words or not all(high >> 30 and 0 < high & 0x3FFFFFFF ^ fixed <= 0x3FFF for high in words[1::2]):
                bad.add(address)
            continue
        if op.startswith(("STL", "LDL")):
            place, register = operands if op.startswith("STL") else operands[::-1]
            offset, count = int((place[1:-1] + "+0").split("+")[1], 16), {"64": 2, "28": 4}.get(op[-2:], 1)
            for i, name in enumerate(["RZ"] * count if register == "RZ" else _following(register, count)):
                target, source = (offset + 4 * i, name) if op.startswith("STL") else (name, offset + 4 * i)
                known[target] = known.get(source)
            continue
        target, *sources = operands[1:] if op.startswith(("SHFL", "LOP3", "R2UR")) and "P" in operands[0] else operands
        if not _REGISTER.fullmatch(target):
            continue
        while sources and re.fullmatch(r"U?P\w", sources[0]):
            sources = sources[1:]
        values = [value(text, 2 if op == "IADD3.64" else 1) for text in sources if text]
        if op == "LOP3.LUT" and sources[1] == "0x1" and values[0] is None:
            values[0] = 0  # The parity of a counter picks one of two stages, and either will do.
        if op == "IADD3.64" and None not in values:
            found = [sum(values) & _WORD, sum(values) >> 32 & _WORD]
        elif op in _RULES and None not in values:
            found = [_RULES[op](*values) & _WORD]
        elif op == "HFMA2" and sources == ["-RZ", "RZ", "0", "0"]:
            found = [0]
        elif op == "CS2R" and sources == ["SRZ"]:
            found = [0, 0]
        else:
            found = [None] * (4 if op.endswith((".128", ".4")) else 2 if ".64" in op or "WIDE" in op else 1)
        known.update(zip(_following(target, len(found)), found))
    return sorted(bad)
