"""Converting a safetensors repository to a GGUF file, with a llama.cpp tree's own tools."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.models import hub
from buildtool.recipe.schema import Model
from buildtool.source.gitstore import GitStore
from buildtool.state import integrity, store
from buildtool.system import diagnosis, process

_SCRIPT = "convert_hf_to_gguf.py"
_SCRIPT_QUANTS = ("f32", "f16", "bf16", "q8_0")  # any other quant takes llama-quantize
_SCRIPT_PACKAGES = ("torch", "transformers", "sentencepiece")


@dataclass(frozen=True)
class ConversionTools:
    """The llama.cpp tree whose conversion script and quantizer are used."""

    git: GitStore
    tree: str
    build_quantizer: Callable[[], Path]  # builds llama-quantize, and returns its path


def quant_of(model: Model) -> str:
    """Return the quant that a recipe's model is converted to, in lower case."""
    default_quant = "f16" if model.part == "projector" else "q8_0"
    return (model.quant or default_quant).lower()


def converted_path(model: Model, tools: ConversionTools) -> Path:
    """Return the path at which the converted file is kept, whether or not it is there yet."""
    repo = str(model.hf)
    quant = quant_of(model)
    # Only the tools' own files count, so that an edit to a patch converts nothing again.
    tool_paths = [_SCRIPT, "conversion", "gguf-py"]
    if quant not in _SCRIPT_QUANTS:
        tool_paths += ["src/llama-quant.cpp", "ggml/src/ggml-quants.c"]
    tool_listing = tools.git.run_for_text("ls-tree", tools.tree, "--", *tool_paths)
    entry = store.digest_json([repo, model.revision, quant, tool_listing, *_part_flags(model)])[:24]
    prefix = "mmproj-" if model.part == "projector" else ""
    return store.mark_in_use(store.home() / "converted" / entry) / f"{prefix}{_model_name(repo)}-{quant}.gguf"


def obtain_converted(model: Model, tools: ConversionTools) -> Path:
    """Return the GGUF file of a repository. It is downloaded and converted unless an earlier run has done so."""
    repo = str(model.hf)
    path = converted_path(model, tools)
    with store.named_lock(f"convert-{path.parent.name}", f"the conversion of {repo}"):
        if not integrity.is_present(path):
            _require_script_packages(repo)
            weights_folder = hub.download_for_conversion(repo, model.revision)
            _convert(weights_folder, model, tools, path)
    return path


def _part_flags(model: Model) -> list[str]:
    """Return the script's flags that choose the part of the repository to convert."""
    return ["--mmproj"] if model.part == "projector" else []


def _model_name(repo: str) -> str:
    """Return the NAME of OWNER/NAME."""
    return repo.partition("/")[2]


def _require_script_packages(repo: str) -> None:
    missing = [package for package in _SCRIPT_PACKAGES if importlib.util.find_spec(package) is None]
    if missing:
        raise SmokeError(
            f"Converting {repo} needs {', '.join(missing)}.",
            "Install buildtool's `convert` extra, or run: "
            f"{sys.executable} -m pip install {' '.join(_SCRIPT_PACKAGES)} protobuf",
            id="conversion-packages-missing",
        )


def _convert(weights_folder: Path, model: Model, tools: ConversionTools, destination: Path) -> None:
    """Run the tree's script, and then llama-quantize if the script can't write the quant itself."""
    repo = str(model.hf)
    quant = quant_of(model)
    log = store.create_log("convert")

    def run_step(title: str, *command: str | Path) -> None:
        with events.step(title):
            result = process.run_logged(command, log, env=os.environ | {"HF_HUB_OFFLINE": "1"}, cwd=scratch)
        if not result.ok:
            hint = "Check that the pinned tree supports this model and this quant."
            raise diagnosis.make_command_error(
                SmokeError, f"Can't convert {repo}", result.output, hint, log, id="conversion-failed"
            )

    with store.scratch_folder("convert") as scratch:
        tools.git.check_out(tools.tree, scratch / "tree", scratch / "index")
        script_quant = quant if quant in _SCRIPT_QUANTS else "bf16"
        converted = scratch / "converted.gguf"
        flags = ("--outtype", script_quant, "--model-name", _model_name(repo), "--outfile", converted)
        title = f"Convert the projector of {repo}" if model.part == "projector" else f"Convert {repo}"
        run_step(
            title, sys.executable, scratch / "tree" / _SCRIPT, weights_folder, *flags, *_part_flags(model)
        )
        if script_quant == quant:
            integrity.move_into_store(converted, destination)
        else:
            quantized = scratch / "quantized.gguf"
            run_step(f"Quantize it to {quant}", tools.build_quantizer(), converted, quantized, quant.upper())
            integrity.move_into_store(quantized, destination)
