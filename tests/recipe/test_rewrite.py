"""Rewriting keys of a recipe: the result is exact, or there is none."""

from pathlib import Path

import pytest

from buildtool.errors import UsageError
from buildtool.recipe import rewriting


def rewritten(text, values):
    Path("r.yaml").write_text(text)
    return rewriting.rewrite_keys(Path("r.yaml"), values).decode()


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("s:\n  tag: b1  # why\n", {"s.tag": None, "s.pr": "5"}, "s:\n  # why\n  pr: 5\n"),
        (
            "s: {tag: b1, # why\n  repo: r}\n",
            {"s.tag": None, "s.pr": "5"},
            "s: {  # why\n  repo: r, pr: 5}\n",
        ),
        ("s: {repo: r, tag: b1}\n", {"s.tag": None}, "s: {repo: r}\n"),
        ("s: {\n  a: 1,\n  b: 2,\n}\n", {"s.b": None}, "s: {\n  a: 1,\n}\n"),
        ("s:  # later\n", {"s.pr": "5"}, "s:\n  pr: 5  # later\n"),
        ("s:\n  commit: >-\n    abc\n  repo: r\n", {"s.commit": "def"}, "s:\n  commit: def\n  repo: r\n"),
        ("a: &x {pr: 1}\ns: *x\n", {"s.pr": "2"}, "a: &x {pr: 1}\ns: {pr: 2}\n"),
        ("p: [a,  # first\n  b]\n", {"p": ["new", "a", "c"]}, "p: [new, a,  # first\n  c]\n"),
        ("p: [a, b]\n", {"p": ["b", "a"]}, "p: [b, a]\n"),
        ("p:  # in order\n  - a\n", {"p": []}, "p: []  # in order\n"),
        ("p: a  # mine\n", {"p": ["a", "b"]}, "p: [a, b]  # mine\n"),
        (
            "m:\n- pr: 12  # not 123\n  commit: '123'\n",
            {"m": [{"pr": "12", "commit": "456"}]},
            "m:\n- pr: 12  # not 123\n  commit: 456\n",
        ),
        ("p: {a: {x: 1}}  # all\n", {("p", "b.c"): {"on": True}}, "p: {a: {x: 1}, b.c: {on: true}}  # all\n"),
    ],
)
def test_only_the_named_keys_change(before, values, after):
    assert rewritten(before, values) == after
    assert rewritten(after, values) == after


@pytest.mark.parametrize(
    ("text", "values", "reason"),
    [
        ("s: {commit: &pin abc}\nlabel: *pin\n", {"s.commit": "def"}, "label would get a wrong value"),
        ("s: {tag: &pin b1}\nlabel: *pin\n", {"s.tag": None, "s.pr": "5"}, "no longer load"),
        ("a: &x {tag: b1}\ns: {<<: *x}\n", {"s.tag": None, "s.pr": "5"}, r"s\.tag would get a wrong value"),
        (
            "s:\n  p:\n    # Keep this.\n    a: 1\n    # And this.\n    b: 2\n",
            {"s.p": "x"},
            "lose the comment",
        ),
    ],
)
def test_a_result_that_reads_back_otherwise_is_refused(text, values, reason):
    with pytest.raises(UsageError, match=reason):
        rewritten(text, values)
