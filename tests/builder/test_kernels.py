"""Kernel selection on a small back end of our own, which g++ can compile and run."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import oddfiles
import pytest
from support import Repo, run

from buildtool.builder import builder, cmake_options, toolchain
from buildtool.builder.kernels import cpp_source, kernel_pruning, pruning_rules
from buildtool.builder.kernels.selection import ANY, GENERAL, PLAIN, KernelSelection
from buildtool.models import ggml_types, model_store
from buildtool.models.gguf_header import GgufTensor
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.schema import Build, Model, Source
from buildtool.server import kernel_needs
from buildtool.server.profile import ServerProfile
from buildtool.source import fetch
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import diagnosis

GGML_H = """\
#include <cstdio>
#include <cstdlib>
enum ggml_type { GGML_TYPE_Q8_0 = 8, GGML_TYPE_Q4_K = 12, GGML_TYPE_Q5_K = 13, GGML_TYPE_FORK = 42 };
#define GGML_ABORT(...) (fprintf(stderr, __VA_ARGS__), exit(9))
"""
MMQ = """\
#include "ggml.h"
template <ggml_type type> void kernel() { printf("kernel %d", type); }

template <ggml_type type>
void mul_mat_q_case(int unused) {
    // a brace in a comment } and one in a string
    (void)"{";
    kernel<type>();
}
#define DECL_MMQ_CASE(type) template void mul_mat_q_case<type>(int)
"""
MAIN = """\
#include "ggml.h"
template <ggml_type type> void mul_mat_q_case(int);
int main(int, char **argv) {
    int type = atoi(argv[1]);
    if (type == 8) mul_mat_q_case<GGML_TYPE_Q8_0>(0);
    if (type == 12) mul_mat_q_case<GGML_TYPE_Q4_K>(0);
    if (type == 13) mul_mat_q_case<GGML_TYPE_Q5_K>(0);
    if (type == 42) mul_mat_q_case<GGML_TYPE_FORK>(0);
}
"""
BACKEND = {
    "mmq.cuh": MMQ,
    "main.cu": MAIN,
    "mmvq.cu": "// A fork renamed the launcher here.\n",
    "CMakeLists.txt": 'file(GLOB SRCS "template-instances/mmq*.cu")\n',
    **{
        f"template-instances/mmq-instance-{name}.cu": f'#include "../mmq.cuh"\nDECL_MMQ_CASE(GGML_TYPE_{name});\n'
        for name in ("Q8_0", "Q4_K", "Q5_K", "FORK")
    },
}
TILES = {
    "mmq.cuh": """\
#include "ggml.h"
#define CASE(fallback_, J_)
#define GGML_CUDA_CC_IS_GCN(cc) (cc < 0)
template <int J, bool other> void kernel() { printf("%d %d", J, other); }

template <int J, bool fallback>
static void launch_mul_mat_q(int cc) {
    const bool force_tiling = GGML_CUDA_CC_IS_GCN(cc) &&
        (J > 4 || fallback);
    if (force_tiling) {
        kernel<J, true>();
        return;
    }
    kernel<J, false>();
}
""",
    "mmq-config-ampere.cuh": "CASE(false, 8);\nCASE(true, 16);\n",
    "mmq-config-blackwell.cuh": "CASE(false, 24);\n",
    "mmq-config-rdna3.cuh": "CASE(false, 32);\n",
    "fattn-vec.cuh": """\
void attend(float logit_softcap) {
    if (logit_softcap == 0.0f) {
        kernel<16, false>();
    } else {
        constexpr bool use_logit_softcap = true;
        kernel<16, use_logit_softcap>();
    }
}
""",
    "main.cu": """\
#include <string>
#include "mmq.cuh"
#include "fattn-vec.cuh"
int main(int, char **argv) {
    std::string name = argv[1];
    if (name == "listed") launch_mul_mat_q<8, false>(86);
    if (name == "on another card") launch_mul_mat_q<24, false>(86);
    if (name == "on AMD") launch_mul_mat_q<32, false>(86);
    if (name == "with the fallback") launch_mul_mat_q<8, true>(86);
    if (name == "tiling") launch_mul_mat_q<8, false>(-1);
    if (name == "soft cap") attend(1);
}
""",
}
DISPATCH = """\
static best_fattn_kernel ggml_cuda_get_best_fattn_kernel(int cc) {
    if (turing_mma_available(cc)) {
        /* more */
        return BEST_FATTN_KERNEL_MMA_F16;
    }
    return BEST_FATTN_KERNEL_TILE;
}
"""


def setup(target, args="", draft=None, **env):
    models = [model_store.obtain_model(Model(fixture=name)) if name else None for name in (target, draft)]
    return ServerProfile("p", *models, tuple(args.split()), env)


def tree_with(backend, tmp_path):
    repo = Repo(tmp_path / "repo")
    commit = repo.commit(
        {"ggml/include/ggml.h": GGML_H} | {f"ggml/src/ggml-cuda/{k}": v for k, v in backend.items()}
    )
    git = GitStore()
    return git, git.tree_of(fetch.fetch_pin(git, Source(repo=str(repo.path), commit=commit), None))


def compile_program(git, made, tmp_path):
    git.check_out(made.tree, tmp_path / "cut", tmp_path / "index")
    units = tmp_path.glob("cut/**/*.cu")
    run("g++", "-std=c++17", "-I", "cut/ggml/include", "-x", "c++", *units, "-o", "program")


@pytest.mark.compile
def test_what_is_left_out_stops_and_what_is_not_known_stays(tmp_path):
    git, tree = tree_with(BACKEND, tmp_path)
    made = kernel_pruning.prune_tree(git, tree, KernelSelection(frozenset({12})), (86,))
    assert (made.left_whole, made.units_saved) == (["mul_mat_vec_q_switch_ncols_dst in mmvq.cu"], 1)
    assert made.tree != kernel_pruning.prune_tree(git, tree, KernelSelection(frozenset({13})), (86,)).tree

    compile_program(git, made, tmp_path)
    assert (run("./program", 12), run("./program", 42)) == ("kernel 12", "kernel 42")
    assert run("nm", "-C", "program").count("void kernel<") == 2
    stopped = subprocess.run(["./program", "13"], capture_output=True, text=True)
    found = diagnosis.diagnose(stopped.stderr)
    assert (stopped.returncode, stopped.stdout) == (9, "")
    assert "mul_mat_q_case [with ggml_type type = GGML_TYPE_Q5_K]" in found.cause
    assert "--kernels all" in found.fix


@pytest.mark.compile
@pytest.mark.parametrize(("graph", "soft_capped"), [(PLAIN, None), (GENERAL, "16 1")])
def test_only_the_tiles_and_branches_that_an_nvidia_card_takes_are_kept(graph, soft_capped, tmp_path):
    git, tree = tree_with(TILES, tmp_path)
    compile_program(
        git, kernel_pruning.prune_tree(git, tree, KernelSelection(graphs=frozenset({graph})), (86,)), tmp_path
    )

    def launched(case):
        ran = subprocess.run(["./program", case], capture_output=True, text=True)
        return None if "--kernels all" in ran.stderr else ran.stdout

    cases = ("listed", "on another card", "on AMD", "with the fallback", "tiling", "soft cap")
    assert list(map(launched, cases)) == ["8 0", "24 0", None, None, None, soft_capped]
    assert run("nm", "-C", "program").count("void kernel<") == (4 if soft_capped else 3)


@pytest.mark.parametrize("table", ["CASE(false, WIDE)", "return by_formula(J);"])
def test_a_table_of_tiles_that_cannot_be_read_keeps_them_all(table):
    def functions(sources):
        return [rule.function for rule in pruning_rules.derive_rules(KernelSelection(), (86,), sources, "")]

    assert "launch_mul_mat_q" in functions(TILES)
    assert "launch_mul_mat_q" not in functions(TILES | {"mmq-config-next.cuh": table})


@pytest.mark.compile
def test_a_cut_build_counts_the_files_that_it_joined_as_inputs(tmp_path):
    project = """cmake_minimum_required(VERSION 3.18)
project(backend CXX)
file(GLOB_RECURSE UNITS *.cu)
set_source_files_properties(${UNITS} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
add_executable(program ${UNITS})
target_include_directories(program PRIVATE ggml/include)
"""
    backend = {f"ggml/src/ggml-cuda/{name}": text for name, text in BACKEND.items()}
    repo = Repo(tmp_path / "repo")
    commit = repo.commit({"CMakeLists.txt": project, "ggml/include/ggml.h": GGML_H} | backend)
    git = GitStore()
    tree = git.tree_of(fetch.fetch_pin(git, Source(repo=str(repo.path), commit=commit), None))
    made = kernel_pruning.prune_tree(git, tree, KernelSelection(frozenset({12})), (86,))
    job = builder.BuildJob(
        tree,
        commit,
        0,
        Arch(),
        ("program",),
        cmake_options.choose_options(Build(), Arch()),
        toolchain.prepare_toolchain(Arch(), None),
        made,
    )
    instances = {path for path in backend if "instance" in path}
    assert instances - set(git.list_files(made.tree))
    for cached in (False, True):
        built = builder.build(git, job, 1, "Compile")
        assert (built.cached, instances - built.read_tree_inputs()) == (cached, set())
        assert "ggml/src/ggml-cuda/CMakeLists.txt" not in built.read_tree_inputs()


@pytest.mark.parametrize(
    "text",
    [
        "void f(int);\n",
        "void f() {\n}\nvoid f(int) {\n}\n",
        "void f() {\n#if A\n if (a) {\n#else\n {\n#endif\n }\n}\n",
        "#if A\nvoid f() {\n#else\nint g() {\n }\n#endif\n}\n",
    ],
)
def test_an_unusual_function_is_not_found(text):
    assert cpp_source.find_function_body(text, "f") is None


def attention(ratio, sms, dispatch=DISPATCH, size=128, graphs=()):
    selection = KernelSelection(attention=frozenset({(size, ratio)}), graphs=frozenset(graphs))
    return {
        rule.instances: rule.unwanted
        for rule in pruning_rules.derive_rules(selection, sms, {"fattn.cu": dispatch}, "")
    }


def test_the_cut_suits_every_arch_and_follows_the_trees_dispatch():
    def drops_tiles(*args, **keys):
        return str(keys.get("size", 128)) in attention(4, *args, **keys)["fattn-tile"][0]["DKQ"]

    assert drops_tiles((75, 120))
    assert not drops_tiles((70, 86))
    assert not drops_tiles((86,), size=72)
    assert not drops_tiles((86,), DISPATCH.replace("/* more */", "if (x) return BEST_FATTN_KERNEL_TILE;"))
    assert not drops_tiles((86,), DISPATCH.replace("(cc))", "(cc) && x)"))
    assert attention(4, (86,))["fattn-mma-f16"][1]["ncols2"] == ("2", "8")
    assert attention(6, (86,))["fattn-mma-f16"][1]["ncols2"] == ("4",)  # 8 from Turing on, 2 on Volta
    assert "fattn-mma-f16" not in attention(ANY, (86,), size=ANY)


def test_plain_graphs_keep_only_the_groups_that_the_tree_sends_them_to():
    branch = "    if (use_gqa_opt && gqa_ratio > {}) {{\n  next<DKQ, DV, {}>(ctx, dst);\n  return;\n    }}\n"
    rounding = "\n".join(branch.format(group // 2, group) for group in (8, 4, 2))

    def dropped(*args, **keys):
        return "".join(attention(*args, **keys)["fattn-mma-f16"][1]["ncols2"])

    assert dropped(6, (86,), rounding, graphs=[PLAIN]) == "124"
    assert dropped(1, (86,), rounding, graphs=[PLAIN]) == "248"
    assert dropped(6, (86,), rounding, graphs=[PLAIN, GENERAL]) == "24"
    assert dropped(6, (70, 86), rounding, graphs=[PLAIN]) == "14"
    assert dropped(3, (86,), graphs=[PLAIN]) == "28"


def test_only_a_build_for_plain_graphs_refuses_another_architecture():
    dense = setup("dense")
    metadata = {key.replace("qwen3", "bert"): value for key, value in dense.target.header.metadata.items()}
    header = dataclasses.replace(dense.target.header, metadata=metadata | {"general.architecture": "bert"})
    encoder = kernel_needs.find_needed_kernels(
        dataclasses.replace(dense, target=dataclasses.replace(dense.target, header=header))
    )
    plain = kernel_needs.find_needed_kernels(dense)
    assert plain.describe_missing(encoder) == [
        "unquantized experts or other architectures than Qwen3, Qwen3.5 and DFlash"
    ]
    assert (
        encoder.describe_missing(plain)
        == dataclasses.replace(plain, graphs=frozenset()).describe_missing(encoder)
        == []
    )


def test_needs_come_from_headers_and_flags():
    assert kernel_needs.find_needed_kernels(setup("dense", "-fa on", "draft")).describe() == [
        *(f"{name} matrices" for name in ("F32", "Q8_0", "Q4_K", "Q6_K")),
        "head size 128 with GQA ratio 4",
        "F16/F16 KV cache",
    ]
    assert kernel_needs.find_needed_kernels(
        setup("moe-q2_0", "-ctk q8_0"), [{"LLAMA_ARG_CACHE_TYPE_V": "q4_0"}]
    ).describe() == [
        *(f"{name} matrices" for name in ("F32", "F16", "Q4_0", "Q8_0", "Q2_0")),
        "head size 256 with GQA ratio 8",
        "Q8_0/F16 KV cache",
        "Q8_0/Q4_0 KV cache",
    ]


def test_a_vector_that_is_multiplied_keeps_its_kernel():
    model = setup("hybrid_moe", "-fa on")
    assert "BF16 matrices" not in kernel_needs.find_needed_kernels(model).describe()
    gate = GgufTensor("blk.0.ffn_gate_inp_shexp.weight", (2048,), ggml_types.BY_NAME["BF16"].id)
    header = dataclasses.replace(model.target.header, tensors=(*model.target.header.tensors, gate))
    changed = dataclasses.replace(model, target=dataclasses.replace(model.target, header=header))
    assert "BF16 matrices" in kernel_needs.find_needed_kernels(changed).describe()


@pytest.mark.parametrize("name", ["blk.0.ffn_up_exps.weight", "blk.0.ffn_up_exps.weight.lora_a"])
def test_unquantized_experts_keep_their_kernels(name):
    model = setup("hybrid_moe", "-fa on")
    experts = GgufTensor(name, (256, 256, 8), ggml_types.BY_NAME["F32"].id)
    header = dataclasses.replace(model.target.header, tensors=(*model.target.header.tensors, experts))
    changed = dataclasses.replace(model, target=dataclasses.replace(model.target, header=header))
    assert (
        kernel_needs.find_needed_kernels(model).is_plain,
        kernel_needs.find_needed_kernels(changed).is_plain,
    ) == (True, False)


def test_only_a_state_space_model_keeps_the_scan():
    hybrid = setup("hybrid", "-fa on")
    assert "ssm layers" not in kernel_needs.find_needed_kernels(hybrid).describe()
    skip = GgufTensor("blk.0.ssm_d", (1, 16), ggml_types.BY_NAME["F32"].id)
    header = dataclasses.replace(hybrid.target.header, tensors=(*hybrid.target.header.tensors, skip))
    mamba = dataclasses.replace(hybrid, target=dataclasses.replace(hybrid.target, header=header))
    assert "ssm layers" in kernel_needs.find_needed_kernels(mamba).describe()


def test_a_projector_keeps_its_kernels_whatever_its_name(tmp_path):
    blob = oddfiles.projector().write(tmp_path / "sha256-0123")
    assert "media layers" in kernel_needs.find_needed_kernels(setup("dense", f"--mmproj {blob}")).describe()


def test_a_header_that_says_too_little_keeps_all_attention():
    dense = setup("dense")
    bare = dataclasses.replace(dense.target, header=dataclasses.replace(dense.target.header, metadata={}))
    assert kernel_needs.find_needed_kernels(dataclasses.replace(dense, target=bare)).attention == {(ANY, ANY)}


@pytest.mark.compile
def test_smoke_refuses_a_model_that_the_build_does_not_cover(cli, recipe, tmp_path):
    folder = Path(
        shutil.copytree(cli("build", recipe())["builds"][0]["bin_dir"], tmp_path / "bin", symlinks=True)
    )
    store.write_json(folder / "kernels.json", kernel_needs.find_needed_kernels(setup("dense")).to_json())
    binary = folder / "llama-server"
    answer = cli("verify", "--binary", binary, "--reference", binary, "--target", "fixture:dense").exits(0)
    assert answer["results"][0]["kernels"] == {"candidate": "models", "reference": "models"}
    assert "neither is compared with a build that has all kernels" in answer.said
    answer = cli("smoke", "--binary", binary, "--target", "fixture:moe-q2_0").exits(6)
    assert "Q2_0 matrices; head size 256 with GQA ratio 8" in answer.error
    assert "--kernels all" in answer.error
