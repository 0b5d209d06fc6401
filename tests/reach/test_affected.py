"""What uses a changed line or kernel, on a few lines that have the shape of llama.cpp. No compiler runs."""

import pytest

from buildtool.changes import affected, switches
from buildtool.changes.affected import AffectedParts
from buildtool.changes.change_set import ChangedToken, Kernel

CPU, CUDA = "ggml/src/ggml-cpu/", "ggml/src/ggml-cuda/"
MANY = [f"OTHER{number}" for number in range(13)]
SOURCES = {
    "ggml/include/ggml.h": f"""
        enum ggml_type {{ GGML_TYPE_F32 = 0, GGML_TYPE_Q5_K = 13, GGML_TYPE_BF16 = 30, GGML_TYPE_Q2_0 = 42 }};
        enum ggml_op {{
            GGML_OP_NONE = 0, GGML_OP_MUL, GGML_OP_NORM, GGML_OP_ROPE, GGML_OP_ROPE_BACK, GGML_OP_MUL_MAT,
            GGML_OP_CONV_2D, GGML_OP_DUP, GGML_OP_CPY, GGML_OP_UNARY, {", ".join(f"GGML_OP_{name}" for name in MANY)}
        }};
        enum ggml_unary_op {{ GGML_UNARY_OP_FLOOR, GGML_UNARY_OP_CEIL }};
    """,
    CPU + "fallback.h": "#define dot_two_generic dot_two\n",
    CPU + "dots.c": """
        void dot_two_generic(float * GGML_RESTRICT sum) { two_bits(); }
        void dot_brain(float *sum) { brain_float(); }
        void dot_plain(float *sum) { plain_float(); }
        static void turn(void) { namesake(); }
    """,
    CPU + "cpu.cpp": """
        float floors[256];
        static const struct traits traits[] = {
            [GGML_TYPE_F32] = { .vec_dot = dot_plain },
            [GGML_TYPE_Q2_0] = { .vec_dot = dot_two },
            [GGML_TYPE_BF16] = { .vec_dot = dot_brain },
        };
        void start() {
            floors[0] = filled_at_the_start();
        }
        int count(tensor *node) { return used_by_all(node); }
        void multiply(tensor *node) {
            traits[node->type].vec_dot(node);
        again:
            after_a_goto_label();
        }
        void convolve(tensor *node) { unfold(node); multiply(node); }
        static void turn(tensor *node) {
        #ifdef WIDE
            for (int i = 0; i < 8; i++) {
        #else
            for (int i = 0; i < 4; i++) {
        #endif
                after_uneven_branches();
            }
        }
        void rotate(tensor *node) {
            switch (node->type) {
                case GGML_TYPE_F32: turn(node); break;
                case GGML_TYPE_BF16: turn(node); break;
            }
        }
        void duplicate(tensor *node) { copied_bytes(node); }
        void copy(tensor *node) { duplicate(node); }
        void unary(tensor *node) {
            of_every_unary();
            switch (kind(node)) {
                case GGML_UNARY_OP_FLOOR: look_up(floors); break;
                case GGML_UNARY_OP_CEIL: round_up(node); break;
            }
        }
        void forward(tensor *node) {
            switch (node->op) {
                case GGML_OP_MUL_MAT: { multiply(node); } break;
                case GGML_OP_CONV_2D: convolve(node); break;
                case GGML_OP_ROPE:
                case GGML_OP_ROPE_BACK: rotate(node); break;
                case GGML_OP_DUP: duplicate(node); break;
                case GGML_OP_CPY: copy(node); break;
                case GGML_OP_UNARY: unary(node); break;
                case GGML_OP_NORM:
                    size = under_its_own_label();
                    break;
                MANY
            }
        }
        void fuse(tensor *node) { fused_kernel(); }
        void loop(graph *graph) {
            in_the_graph_loop();
            if (can_fuse(graph, { GGML_OP_NORM, GGML_OP_MUL })) { fuse(node); }
            forward(node);
        }
    """.replace("MANY", " ".join(f"case GGML_OP_{name}: size = count(node); break;" for name in MANY)),
    CUDA + "cuda.cu": """
        template <ggml_type type> static __global__ void product(float *x) {}
        template <float (*op)(float)> static __global__ void each(float *x) {}
        static __global__ void special(float *x) {}
        void try_special(tensor *node) {
            if (node->type != GGML_TYPE_Q2_0 || !enabled) { return; }
            special<<<1, 1>>>(node);
        }
        template <ggml_type type> void launch(tensor *node) { product<type><<<1, 1>>>(node); }
        template <float (*op)(float)> void unary(tensor *node) { each<op><<<1, 1>>>(node); }
        void multiply(tensor *node) {
            try_special(node);
            switch (node->type) {
                case GGML_TYPE_Q5_K: launch<GGML_TYPE_Q5_K>(node); break;
                case GGML_TYPE_Q2_0: launch<GGML_TYPE_Q2_0>(node); break;
            }
        }
        void forward(tensor *node) {
            switch (node->op) {
                case GGML_OP_MUL_MAT: multiply(node); break;
                case GGML_UNARY_OP_FLOOR: unary<op_floor>(node); break;
                case GGML_UNARY_OP_CEIL: unary<op_ceil>(node); break;
            }
            int speer = 1; // not a peer
        }
    """,
    CUDA + "allreduce.cu": "void add() { across_cards(); }",
    "ggml/src/ggml-backend.cpp": "void compute() { scheduled(); }",
    "src/llama-arch.cpp": """
        names table = { { LLM_ARCH_ONE, "one" }, { LLM_ARCH_TWO, "two-b" }, { LLM_ARCH_SIX, "six" } };
    """,
    "src/llama-model.cpp": """
        model *create(llm_arch arch) {
            if (mode == LLAMA_SPLIT_MODE_ROW) { refuse(); }
            if (arch == LLM_ARCH_SIX) {
                only_for_six();
            }
            switch (arch) {
                case LLM_ARCH_ONE: return new model_one(params);
                case LLM_ARCH_TWO: return new model_two(params);
                case LLM_ARCH_SIX: return new model_six(params);
            }
        }
    """,
    "src/llama-cells.cpp": """
        void shift(llama_pos by) {}
        int index_of(int cell) { return a_plain_integer(cell); }
    """,
    "src/llama-sampler.cpp": "void sample(int llama_position) { sampled(); } // no llama_pos here",
    "src/models/models.h": """
        struct base { void layer(); };
        struct model_one { struct graph : base { graph(); }; };
        struct model_two { struct graph : base { graph(); }; };
        struct model_six { using graph = model_one::graph; };
    """,
    "src/models/one.cpp": "model_one::graph::graph() { own_graph(); }",
    "src/models/base.cpp": "void base::layer() { shared_layer(); }",
}
FILES = {path: text.encode() for path, text in SOURCES.items()}


def changing(word, function=None):
    """What is affected by a change to the one line that holds a word."""
    ((path, text),) = [(path, text) for path, text in SOURCES.items() if word in text]
    line = text.count("\n", 0, text.index(word)) + 1
    return affected.find_parts_affected_by(FILES, [ChangedToken(path, line, function, required=True)], [])


@pytest.mark.parametrize(
    ("word", "operators", "types"),
    [
        ("two_bits", ["MUL_MAT:q2_0"], ["Q2_0"]),
        ("brain_float", ["MUL_MAT:bf16"], ["BF16"]),
        ("plain_float", ["MUL_MAT"], []),
        ("after_a_goto_label", ["MUL_MAT"], []),
        ("after_uneven_branches", ["ROPE", "ROPE_BACK"], []),
        ("under_its_own_label", ["NORM"], []),
        ("filled_at_the_start", ["FLOOR"], []),
        ("of_every_unary", ["CEIL", "FLOOR"], []),
        ("copied_bytes", ["CPY", "DUP"], []),
        ("fused_kernel", ["NORM"], []),
        ("namesake", [], []),
        ("used_by_all", [], []),
        ("in_the_graph_loop", [], []),
    ],
)
def test_the_operators_and_types_of_a_line(word, operators, types):
    parts = changing(word)
    assert parts.operators == ({"CPU": tuple(operators)} if operators else {})
    assert parts.tensor_types == dict.fromkeys(types, False)


@pytest.mark.parametrize(
    ("name", "operator", "types"),
    [
        ("product<(ggml_type)13>", "MUL_MAT:q5_K", ["Q5_K"]),
        ("special", "MUL_MAT:q2_0", ["Q2_0"]),
        ("each<&(op_floor(float))>", "FLOOR", []),
    ],
)
def test_the_operator_and_type_of_a_kernel(name, operator, types):
    parts = affected.find_parts_affected_by(FILES, [], [Kernel("symbol", name, CUDA + "cuda.cu")])
    operator_name, _, tensor_type = operator.partition(":")
    assert parts == AffectedParts(
        operators={"CUDA0": (operator,)},
        tensor_types=dict.fromkeys(types, True),
        changes_kernels=True,
        device_code=True,
        operator_code=(
            affected.OperatorCode(f"the kernel {name}", "symbol", operator_name, tensor_type or None),
        ),
    )


def test_a_declaration_that_nothing_uses_names_no_operator():
    line = SOURCES[CPU + "dots.c"].split("two_bits")[0].count("\n") + 1
    assert affected.find_parts_affected_by(FILES, [ChangedToken(CPU + "dots.c", line)], []).operators == {}


def test_the_architectures_of_a_line():
    assert changing("own_graph") == AffectedParts(architectures=("one",))
    assert changing("shared_layer").architectures == ("one", "two-b")
    assert changing("only_for_six") == AffectedParts(architectures=("six",), shared_host_code=True)
    assert changing("refuse").architectures == ()
    assert changing("own_graph", "model_one::graph_mtp::graph_mtp").multi_token_prediction


def test_code_for_several_gpus():
    assert changing("across_cards") == AffectedParts(several_gpus=True, device_code=True)
    assert changing("scheduled", "ggml_backend_sched_compute_splits").several_gpus
    assert changing("LLAMA_SPLIT_MODE_ROW").several_gpus
    assert not changing("speer").several_gpus


def test_device_code_and_code_for_the_cache_or_positions():
    words = (
        "speer",
        "scheduled",
        "round_up",
        "after_uneven_branches",
        "a_plain_integer",
        "sampled",
        "own_graph",
    )
    assert [word for word in words if changing(word).device_code] == ["speer", "scheduled"]
    assert [word for word in words if changing(word).cache_or_positions] == [
        "after_uneven_branches",
        "a_plain_integer",
    ]


def test_the_switches_that_some_lines_read():
    text = b"""#define IS_ON (getenv("IN_MACRO") != nullptr)
        void f() {
            getenv("UNCHANGED");
            std::getenv(
                "OVER_TWO_LINES");
            getenv(name); my_getenv("WRAPPED"); puts("getenv(\\"QUOTED\\")"); // getenv("COMMENT")
        }"""
    assert switches.switches_read_on_lines(text, {1, 5, 6}) == {"IN_MACRO", "OVER_TWO_LINES"}
