"""The JUnit form of a receipt. It is green exactly when the verdict is `pass`."""

from __future__ import annotations

from typing import Any
from xml.etree import ElementTree

from samebits.core.text import printable
from samebits.core.verdict import Status

# Work that did not run is an error, since CI systems show a skip as green.
_ELEMENT_OF = {
    Status.FAIL: ("failure", "fail"),
    Status.NOT_RUN: ("error", "incomplete"),
    Status.KNOWN_FAILURE: ("skipped", "pytest.xfail"),
}


def junit_xml(receipt: dict[str, Any]) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=f"samebits {receipt['command']}", timestamp=receipt["started"])
    properties = _add(suite, "properties")
    for key in ("verdict", "scope"):
        _add(properties, "property", name=key, value=receipt[key])

    gaps = [
        {"group": "scope", "name": f"gap {number}", "status": Status.NOT_RUN, "message": gap}
        for number, gap in enumerate(receipt["gaps"], start=1)
    ]
    for check in [*receipt["checks"], *gaps]:
        case = _add(suite, "testcase", classname=check["group"], name=check["name"], time=check.get("seconds", 0))
        if check["status"] in _ELEMENT_OF:
            tag, kind = _ELEMENT_OF[check["status"]]
            message, rerun = check.get("message", ""), check.get("rerun")
            element = _add(case, tag, type=kind, message=message.partition("\n")[0])
            element.text = printable(message + (f"\nrerun: {rerun}" if rerun else ""))

    suite.set("time", str(receipt["seconds"]))
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(sum(1 for _ in suite.iter(tag))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {key: printable(str(value)) for key, value in attributes.items()})
