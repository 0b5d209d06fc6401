"""Faults in real llama.cpp that the basic case misses, on a small hybrid model.

One patch holds them all, and the profile's FAULT picks one, so that a single build serves every test.
"""

import pytest

pytestmark = pytest.mark.slow  # a build of its own, and a whole plan for each fault

CONTEXT = "src/llama-context.cpp"
HELPERS = """
static bool planted(const char * name) {
    return getenv("FAULT") && !strcmp(getenv("FAULT"), name);
}

static void set_low_bit(const char * name, const void * value) {
    if (value && planted(name)) {
        *(uint8_t *) value |= 1;
    }
}

static llama_pos depth_of(llama_context * ctx, llama_seq_id sequence) {
    return sequence < (llama_seq_id) ctx->n_seq_max() ? llama_memory_seq_pos_max(ctx->get_memory(), sequence) : -1;
}
"""
FAULTS = {
    "    res = ctx->get_sampled_logits_ith(i);": """
    if (depth_of(ctx, 0) > 400 || depth_of(ctx, 1) > 400) set_low_bit("depth", ctx->get_logits_ith(i));
    if (depth_of(ctx, 0) > 0 && depth_of(ctx, 1) > 0) set_low_bit("slots", ctx->get_logits_ith(i));
""",
    "    return ctx->get_sampled_logits_ith(i);": 'set_low_bit("sampler", ctx->get_sampled_logits_ith(i));',
    # The first score of the second row of DFlash2's lattice, which begins with 16 candidates.
    "    return ctx->get_embeddings_nextn();": 'set_low_bit("head", ctx->get_embeddings_nextn() + 2048 + 16);',
    "    return ctx->state_seq_set_data(seq_id, src, size, flags);": """
    if (flags && planted("checkpoint") && size > 100000) memset((void *) (src + size - 4096), 0, 4096);
""",
}
FLAGS = "-c 512 -np 2 --kv-unified -ub 32 -t 1 -fa on --spec-draft-n-max 2"


@pytest.fixture
def verify(cli, recipe, patches):
    changed = patches.read(CONTEXT).replace(
        "float * llama_get_logits(", f"{HELPERS}\nfloat * llama_get_logits("
    )
    for marker, code in FAULTS.items():
        assert changed.count(marker) == 1
        changed = changed.replace(marker, f"{code}\n{marker}")
    patches.write("faults", CONTEXT, changed)

    def run(fault, flags="", *words, draft=None):
        profile = {"target": "hybrid", "args": f"{FLAGS} {flags}", "env": {"FAULT": fault}}
        models = {name: {"fixture": name} for name in ("hybrid", "hybrid_dflash2")}
        path = recipe(models=models, profiles={"p": profile | {"draft": draft}}, verify={"tokens": 8})
        return cli("verify", path, "--profile", "p", "--no-blame", "--reach", "any", *words)

    return run


def verdicts(answer):
    return {case["name"]: case["verdict"] for case in answer["cases"]}


def test_with_no_fault_every_scenario_does_what_it_is_for(verify):
    answer = verify("none", "--spec-type draft-dflash", draft="hybrid_dflash2").exits(0)
    assert set(verdicts(answer).values()) == {"identical"}
    assert len(answer["cases"]) == 13
    assert max(case["depth"] for case in answer["cases"]) == 488


@pytest.mark.parametrize(
    ("fault", "flags", "scenario"),
    [
        ("checkpoint", "", "edited turn"),
        ("slots", "", "slots"),
        ("depth", "", "depth"),
        ("sampler", "-bs", "sampling"),
    ],
)
def test_a_fault_that_only_a_scenario_shows(verify, fault, flags, scenario):
    found = verdicts(verify(fault, flags).exits(7))
    assert found["basic"] == "identical"
    assert [name for name, verdict in found.items() if verdict == "differs"] == [scenario]


def test_one_bit_of_a_dflash2_heads_output(verify):
    answer = verify("head", "--spec-type draft-dflash", "--quick", draft="hybrid_dflash2").exits(7)
    (result,) = answer["results"]
    assert (result["drafted_equal"], result["tokens_equal"], result["first_row"]["model"]) == (
        True,
        True,
        "draft",
    )
