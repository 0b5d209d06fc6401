"""Telling what a GGUF file is for, since the format also holds projectors, adapters and statistics."""

from dataclasses import dataclass

from buildtool.models.findings import ModelFinding
from buildtool.models.gguf_header import GgufHeader


@dataclass(frozen=True)
class GgufRole:
    """A purpose that a GGUF file can have."""

    name: str  # as JSON has it
    description: str
    hint: str  # what to do with a file that was given in a model's place


MODEL = GgufRole("model", "a whole model", "")
DRAFT = GgufRole("draft", "a draft that works only beside its target", "Give it as the draft.")
PROJECTOR = GgufRole(
    "projector", "a multimodal projector", "Name the language model, and give this to --mmproj."
)
ADAPTER = GgufRole("adapter", "a LoRA adapter", "Name its base model, and give this to --lora.")
CONTROL_VECTOR = GgufRole(
    "control-vector", "a control vector", "Name its base model, and give this to --control-vector."
)
IMATRIX = GgufRole("imatrix", "an importance matrix", "Only llama-quantize reads it. Name a quantized model.")
VOCABULARY = GgufRole("vocabulary", "a vocabulary without weights", "Convert the model without --vocab-only.")
OTHER = GgufRole("other", "no language model", "Name a model that was converted for llama.cpp.")


def find_role(file: GgufHeader) -> GgufRole:
    """Return what a GGUF file is for, by its metadata and its tensors."""
    has_vocabulary = any(key.startswith("tokenizer.ggml.") for key in file.metadata)
    has_layers = file.architecture_value("block_count") is not None
    # The loader never reads general.type, which a merged model may have kept from its adapter.
    declared_type = file.metadata.get("general.type")
    if file.architecture == "clip":
        return PROJECTOR
    if file.architecture == "controlvector":
        return CONTROL_VECTOR
    if declared_type == "adapter" and not (has_vocabulary and has_layers):
        return ADAPTER
    if declared_type == "imatrix":
        return IMATRIX
    if not file.tensors:
        return VOCABULARY if has_vocabulary else OTHER
    if not file.architecture or not (has_vocabulary or has_layers):
        return OTHER
    return DRAFT if file.draft_kind else MODEL


def is_encoder(file: GgufHeader) -> bool:
    """Return whether a model reads its whole input at once, and so can't generate."""
    return file.architecture_value("attention.causal") is False or file.architecture == "t5encoder"


def is_made_for_vectors(file: GgufHeader) -> bool:
    """Return whether a model is an encoder, or a language model that was trained to have its output pooled."""
    return is_encoder(file) or bool(file.architecture_number("pooling_type"))


def list_media(projector: GgufHeader) -> tuple[str, ...]:
    """Return the kinds of input that a projector encodes, and of output that it makes."""
    keys_by_medium = {
        "images": "clip.has_vision_encoder",
        "audio": "clip.has_audio_encoder",
        "speech": "clip.has_gen_audio_encoder",
    }
    return tuple(medium for medium, key in keys_by_medium.items() if projector.metadata.get(key))


def check_as_target(file: GgufHeader) -> list[ModelFinding]:
    """Return an error unless the file can be served by itself."""
    if find_role(file) == DRAFT:
        message = f"{file.path.name} is a draft ({file.draft_kind}), not a target."
        hint = "Give it as the draft, beside the model that it was made for."
        return [ModelFinding("error", message, hint, id="draft-given-as-target")]
    return check_as_model(file)


def check_as_model(file: GgufHeader) -> list[ModelFinding]:
    """Return an error unless the file is a target or a draft."""
    role = find_role(file)
    if role in (MODEL, DRAFT):
        return []
    message = f"{file.path.name} is {role.description}: llama-server can't generate with it."
    return [ModelFinding("error", message, role.hint, id="not-a-language-model")]


def check_as_adapter(file: GgufHeader, target: GgufHeader) -> list[ModelFinding]:
    """Return an error unless --lora can apply the file to this target."""
    name = file.path.name
    hint = f"Give --lora an adapter that was converted for {target.path.name}."
    if file.metadata.get("general.type") != "adapter":
        return [
            ModelFinding(
                "error",
                f"{name} is {find_role(file).description}, not a LoRA adapter.",
                hint,
                id="not-an-adapter",
            )
        ]
    if file.architecture != target.architecture:
        message = (
            f"The adapter {name} is for '{file.architecture}', and the target is '{target.architecture}'."
        )
        return [ModelFinding("error", message, hint, id="adapter-architecture-differs")]
    return []


def check_as_projector(file: GgufHeader) -> list[ModelFinding]:
    """Return an error unless --mmproj can find a projector in the file, which may hold a model too."""
    if find_role(file) == PROJECTOR or any(key.startswith("clip.") for key in file.metadata):
        return []
    message = f"{file.path.name} is {find_role(file).description}, not a multimodal projector."
    hint = "Name the mmproj file that was published with the model, or convert one with `part: projector`."
    return [ModelFinding("error", message, hint, id="not-a-projector")]
