import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile

HOSTILE = "<script> ``` | *"


def test_the_report_marks_the_lines_that_did_not_run(cli, recipe, patches, tmp_path):
    patches.after_each_row("half", f'if (getenv("never")) {{\n    puts("{HOSTILE}");\n}}')
    profile = {"target": "m", "env": {"REMARK": HOSTILE, "HF_TOKEN": "hunter22"}}
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"p": profile})
    answer = cli("verify", path, *(f"--save=out/r.{end}" for end in ("md", "html", "json"))).exits(0)
    md, html, data = (Path(f"out/r.{end}").read_text() for end in ("md", "html", "json"))
    assert "````diff\n+++ src/llama.c" in md
    assert [line for line in md.splitlines() if line.startswith("!")] == [f'!    puts("{HOSTILE}");']
    assert "<script>" not in html + md.partition("````")[0].replace("\\<", "")
    assert html.count('<div class="missed">') == html.count("<mark>marked line") == 1
    assert json.loads(data).items() >= answer.data.items()
    for text in (md, html):
        assert answer["reached"] in text
        assert all(
            word in text for word in ("0001-half.patch", "draft-q8_0.gguf", json.loads(data)["commit"])
        )
    assert "hunter22" not in md + html + data
    assert str(tmp_path) not in md + html + data


def test_a_failure_is_reported_too(cli, recipe, patches):
    name = patches.after_each_row("fault", "((uint32_t *)row)[1] ^= 1;")
    assert cli("verify", recipe(), "--save", "r.pdf").exits(2).error_id == "unknown-report-format"
    cli("verify", recipe(), "--profile", "fixture", "--save", "r.md", "--save", "r.html").exits(7)
    # No line was counted, so the page must not suggest that the unmarked ones ran.
    assert "The diff" in Path("r.html").read_text() and "marked line" not in Path("r.html").read_text()
    assert "**differs: " in Path("r.md").read_text()
    assert f"The culprit is {name}" in Path("r.md").read_text()
