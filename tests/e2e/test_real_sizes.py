"""Thin copies and full depth on a real llama-server, on the CPU."""

import pytest

from buildtool.verify.plan import make
from buildtool.workflows import verify

NARROWED_INDEX = (
    "src/llama-kv-cache.cpp",
    "offs + sinfo.idxs[s][i];\n        }\n    }\n}\n\nvoid llama_kv_cache::set_input_v_idxs",
)


def test_thin_copies_of_a_hybrid_and_its_draft_are_served_together(cli):
    target = cli("fixture", "--like", "fixture:tiny_hybrid", "--layers", 3).exits(0)["path"]
    draft = cli("fixture", "--like", "fixture:tiny_dflash2", "--layers", 3).exits(0)["path"]
    flags = ("-c", "512", "-t", "1", "--spec-type", "draft-dflash", "--spec-draft-n-max", "3")
    answer = cli("smoke", "upstream", "--arch", "cpu", "--target", target, "--draft", draft, "--", *flags)
    assert answer.exits(0)["results"][0]["drafted"]


@pytest.mark.slow  # a build, and four runs to a depth of 65,536
def test_a_fault_past_cell_65535_is_found_with_no_model_named(cli, recipe, patches, monkeypatch):
    def only_the_deep_case(request):
        plan = make.make_plan(request)
        (group,) = [group for group in plan.groups if group.cases[-1].size > 65536]
        return plan.cut_down_to(group)

    monkeypatch.setattr(verify, "make_plan", only_the_deep_case)
    patches.replace("narrowed", *NARROWED_INDEX, NARROWED_INDEX[1].replace("sinfo", "(uint16_t) sinfo"))
    answer = cli("verify", recipe(), "--no-blame").exits(7)
    basic, deep = answer["cases"]
    assert (basic["outcome"], deep["profile"], deep["outcome"]) == ("identical", "host-deep", "differs")
    assert deep["depth"] == 65534
