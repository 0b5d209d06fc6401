"""`inspect`: says what a GGUF file holds and whether it will load, from its header alone.

`smoke`, `verify` and `bench` make the same checks, under the profile's --spec-type and --override-kv. These are
refused from the headers and the flags:

- a Git LFS pointer, a web page, a cut-off file, a repeated key or tensor, and shards that are missing, mixed or
  joined by `cat`;
- a projector, adapter, control vector, importance matrix, bare vocabulary or draft head as the target, and the
  wrong kind of file or architecture for --lora or --mmproj;
- under draft-simple, another kind of vocabulary, other tokens from the sixth on, sizes more than 128 apart, or
  another BOS or EOS being added;
- a DFlash, EAGLE-3 or MTP head that has another hidden size, reads a layer that the target lacks, or lacks more
  than 128 of its words;
- a --spec-type that can't run the draft, and draft-mtp with no MTP block.

These are refused from the tree's source:

- an architecture, tokenizer, pre-tokenizer, tensor type or --spec-type that it lacks, and a type whose blocks have
  another size there;
- tensors that its loader doesn't name, a missing key or tensor that it always requires, and a token table of
  another size than the vocabulary;
- a DFlash or EAGLE-3 draft for an architecture that gives no hidden states.

Warnings cover a lone file's role, a head with other tokens, a draft that no --spec-type uses, a draft length that
the block will clamp, and on old trees a short vocabulary or an EAGLE-3 head's hidden size.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from buildtool.errors import SmokeError
from buildtool.models import draft_compatibility, ggml_types, model_store, roles, tree_support
from buildtool.models.findings import ModelFinding
from buildtool.models.gguf_header import GgufHeader
from buildtool.models.model_loading_code import ModelLoadingCode


@dataclass(frozen=True)
class ModelInspection:
    """What `inspect` found."""

    # The JSON keys of the model, followed by those of its draft if there is one.
    descriptions: list[dict[str, Any]]
    findings: list[ModelFinding]

    @property
    def error(self) -> SmokeError | None:
        """The error for the first finding that is certain to stop a load."""
        for finding in self.findings:
            if finding.level == "error":
                return finding.as_error()
        return None


def inspect_model(model_name: str, draft_name: str | None, recipe_name: str | None) -> ModelInspection:
    """Describe a model and its draft, and check that they fit each other and a recipe's patched source."""
    headers = [
        model_store.obtain_named_model(name).header for name in (model_name, draft_name) if name is not None
    ]
    patched_tree = None
    if recipe_name:
        # This import brings all that a build needs, which is slow.
        from buildtool.targets.project_loading import open_project

        project = open_project(recipe_name)
        patched_tree = ModelLoadingCode(project.git, project.fetch_and_patch().tree)
    findings = _check_models(headers, patched_tree)
    return ModelInspection([_describe_model(header, patched_tree) for header in headers], findings)


def _check_models(headers: list[GgufHeader], patched_tree: ModelLoadingCode | None) -> list[ModelFinding]:
    """Return the findings on a model, or on a target and its draft."""
    model, *drafts = headers
    if drafts:
        findings = draft_compatibility.check_with_usual_spec_type(model, drafts[0], patched_tree)
    elif patched_tree and roles.find_role(model) != roles.DRAFT:
        findings = roles.check_as_target(model)
    else:
        # Nothing says that the model is meant as a target, so being unfit for that is no error.
        findings = [replace(finding, level="warning") for finding in roles.check_as_target(model)]
    for header in headers:
        findings += tree_support.check_loadable(header, patched_tree)
    return findings


def _describe_model(model: GgufHeader, patched_tree: ModelLoadingCode | None) -> dict[str, Any]:
    """Return a model's part of the JSON result. The terminal shows the same keys."""

    def type_name(type_id: int) -> str:
        if patched_tree and type_id in patched_tree.types:
            return patched_tree.types[type_id].name
        return ggml_types.name_of(type_id)

    target_layers = None
    listed_layers = model.architecture_value("target_layers")
    if isinstance(listed_layers, list):
        target_layers = [layer for layer in listed_layers if isinstance(layer, int)]
    type_counts = Counter(type_name(tensor.type_id) for tensor in model.tensors)
    return {
        "path": str(model.path),
        "role": roles.find_role(model).name,
        "architecture": model.architecture,
        "draft_kind": model.draft_kind,
        "tensors": len(model.tensors),
        "types": dict(type_counts.most_common()),
        "shards": len(model.shards),
        "bytes": sum(shard.stat().st_size for shard in model.shards),
        "vocabulary": len(model.tokens),
        "hidden_size": model.architecture_number("embedding_length"),
        "layers": model.architecture_number("block_count"),
        "mtp_layers": model.mtp_layers,
        "block_size": model.architecture_number("block_size"),
        "target_layers": target_layers,
    }
