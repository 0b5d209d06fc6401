"""Verify ten patches that change no bit of the default pin, several times each, and count the passes.

python benchmarks/harmless_patches.py --work DIR

The recipe names no model. Each result is kept in DIR, so an interrupted run carries on.
"""

import argparse
from collections import Counter
from pathlib import Path

from planted_faults import Fault, verify

from buildtool.recipe import loading
from buildtool.targets.project import Project

# What each patch does, its file, the text that it replaces, and the new text, in which {} is the old.
PATCHES = {
    "comment": ("src/llama-graph.cpp", "llm_graph_context::llm_graph_context(", "// lines move\n{}"),
    "log line": ("src/llama-kv-cache.cpp", '"%s: size = %7.2f MiB (%6u cells', '"%s: KV = %7.2f MiB (%6u cells'),
    "operands": ("src/models/qwen35.cpp", "ggml_add(ctx0, cur, ffn_residual)", "ggml_add(ctx0, ffn_residual, cur)"),
    "allocation": ("src/llama-batch.cpp", "    out_ids.clear();\n\n    n_used = 0;", "{}\n    out_ids.reserve(64);"),
    "branch": ("src/llama-memory-recurrent.cpp", "is_full ? 0 : mem->head;", "mem->head * !is_full;"),
    "shortcut": ("src/llama-sampler.cpp", "cur_p->data[i].logit /= temp;", "if (temp != 1.0f) {{\n{}\n}}"),
    "store": ("common/ngram-mod.cpp", "entries[i] = tokens[n];", "if (entries[i] != tokens[n]) {{\n{}\n}}"),
    "lexer": ("common/jinja/lexer.cpp", "    std::string src = source;", "{}\n    tokens.reserve(256);"),
    "new key": ("tools/server/server-task.cpp", '{"has_new_line",        has_new_line},', '{}\n{{"added", 1}},'),
    "chunks": ("ggml/src/ggml-cpu/ggml-cpu.c", "\n    int chunk_size = 16;", "\n    int chunk_size = 32;"),
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the patches and results")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patch", action="append", choices=PATCHES, help="by default all")
    parser.add_argument("--arch", default="cpu")
    args = parser.parse_args()

    project = Project(loading.load_recipe("upstream"))
    counts: Counter[str] = Counter()
    for number in range(1, args.rounds + 1):
        for name in args.patch or PATCHES:
            path, old, new = PATCHES[name]
            text = project.git.read_files(project.series.tree, [path])[path]
            start = text.index(old.encode())
            line = text.count(b"\n", 0, start) + 1
            change = Fault(
                f"harmless-{number}", path, line, start, start + len(old), new.format(old).encode()
            )
            found = verify(change, text, args)
            print(f"{name}, round {number}: {found}", flush=True)
            counts[found] += 1
    print("\n| ending | runs |\n| --- | --- |")
    for ending, count in counts.most_common():
        print(f"| {ending} | {count} |")


if __name__ == "__main__":
    main()
