"""The report as JUnit XML, which CI systems show: a test case for each gate, and one for the verdict."""

from __future__ import annotations

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from kernelvet.report.model import Finding, Report, gravest_first
from kernelvet.report.terminal import as_text, finding_as_text

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def as_junit(report: Report, failing: tuple[str, ...]) -> bytes:
    """Only findings of the `failing` severities fail a case, so that the file agrees with the exit status."""
    suite = _add(None, "testsuite", name=f"kernelvet: {report.candidate}", time=str(report.seconds))
    properties = _add(suite, "properties")
    for name in ("verdict", "reference", "device", "seed"):
        _add(properties, "property", name=name, value=str(getattr(report, name)))
    for name, gate in report.gates.items():
        if gate.reason == "not selected":
            continue
        case = _add(suite, "testcase", classname=report.candidate, name=f"{name} {gate.title}")
        failures = gravest_first(finding for finding in gate.findings if finding.severity in failing)
        if failures:
            _add(case, "failure", _told(failures), type=failures[0].severity, message=failures[0].message)
        elif gate.status == "skipped":
            _add(case, "skipped", message=gate.reason or "")
        if others := [finding for finding in gate.findings if finding.severity not in failing]:
            _add(case, "system-out", _told(others))
    _add_conclusion(suite, report.candidate, report.reason)
    _add(suite, "system-out", as_text(report))
    return _document(suite)


def unfinished(candidate: str) -> bytes:
    """What stands in the file during a check, so that one that ends early cannot leave an older pass there."""
    suite = _add(None, "testsuite", name=f"kernelvet: {candidate}")
    _add_conclusion(suite, candidate, "the check did not finish")
    return _document(suite)


def _add_conclusion(suite: Element, candidate: str, doubt: str | None) -> None:
    case = _add(suite, "testcase", classname=candidate, name="the check is conclusive")
    if doubt:
        _add(case, "error", type="inconclusive", message=doubt)


def _document(suite: Element) -> bytes:
    root = Element("testsuites")
    root.append(suite)
    for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(name, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _told(findings: list[Finding]) -> str:
    return "\n\n".join(map(finding_as_text, findings))


def _add(parent: Element | None, tag: str, text: str | None = None, **attributes: str) -> Element:
    element = Element(tag, {name: _legal(value) for name, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    element.text = text and _legal(text)
    return element


def _legal(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", text)
