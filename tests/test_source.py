import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet import UsageError
from kernelvet.source import MAX_BYTES, extract_code, read_source

CODE = "import torch\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return 2 * x\n"
DRAFT = CODE.replace("2 * x", "3 * x")

REPLIES = {
    "bare": CODE,
    "fenced": f"```python\n{CODE}```\n",
    "no language": f"```\n{CODE}```",
    "capitals": f"```Python\n{CODE}```",
    "tildes": f"~~~py\n{CODE}~~~\n",
    "unclosed": f"Here it is:\n```python\n{CODE}",
    "fence after prose": f"Here it is: ```python\n{CODE}```",
    "fence closed on the last line": f"```python\n{CODE.rstrip()}```",
    "indented in a list": "1. The code:\n" + "".join(f"   {line}\n" for line in f"```python\n{CODE}```".splitlines()),
    "no-break spaces": CODE.replace("    ", "\xa0" * 4),
    "after a draft": f"First try:\n```python\n{DRAFT}```\nBetter:\n```python\n{CODE}```\nIt's faster.",
    "before a usage example": f"```python\n{CODE}```\nUse it:\n```python\nModelNew()(x)\n```\n```bash\nls\n```",
    "after thinking": f"<think>\n```python\n{DRAFT}\n</think>\n```python\n{CODE}```",
    "bare after thinking": f"<think>Let's double it.</think>\n{CODE}",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", REPLIES)
def test_every_form_gives_the_clean_code(form, newline, encoding, tmp_path):
    path = tmp_path / "reply.md"
    path.write_bytes(REPLIES[form].replace("\n", newline).encode(encoding))
    assert read_source(path, "candidate", "ModelNew").code.strip() == CODE.strip()


def test_a_reply_in_several_blocks_is_joined_without_the_blocks_it_does_not_need():
    blocks = [
        "import torch\n",
        "raise SystemExit\n",
        "def double(x):\n    return torch.add(x, x)\n",
        "ModelNew = double\n",
    ]
    namespace = {}
    exec(extract_code("\nThen:\n".join(f"```python\n{block}```" for block in blocks), "ModelNew"), namespace)
    assert namespace["ModelNew"](2) == 4


def test_a_fence_inside_a_docstring_is_left_alone():
    code = f'"""Example:\n```python\nclass ModelNew: ...\n```\n"""\n{CODE}'
    assert extract_code(code, "ModelNew") == code


@given(st.text(st.characters(exclude_characters="`~<"), max_size=200), st.text(max_size=200))
def test_prose_around_a_fence_never_changes_the_code(before, after):
    after = after.replace("ModelNew", "").replace("</think>", "")
    assert extract_code(f"It is here! {before}\n```python\n{CODE}```\n{after}", "ModelNew") == CODE


@pytest.mark.parametrize(
    ("content", "words"), [(b"#" * (MAX_BYTES + 1), "larger than the limit of 2 MiB"), (b"\x7fELF\0\0", "is not text")]
)
def test_what_is_not_source_is_refused(content, words, tmp_path):
    (tmp_path / "c.py").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_source(tmp_path / "c.py", "candidate", "ModelNew")
