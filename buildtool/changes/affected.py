"""The parts of llama.cpp that a series' changes belong to. They choose the cases that a plan adds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AffectedParts:
    """What the changed code of one build is used by."""

    files: tuple[str, ...] = ()  # every path that the series changes, whether or not the build reads it
    architectures: tuple[str, ...] = ()  # as GGUF files name them
    multi_token_prediction: bool = False  # whether the code of an MTP block is changed
    # The tensor types whose kernels are changed, such as Q5_K, and whether those are CUDA's kernels.
    tensor_types: dict[str, bool] = field(default_factory=dict)
    # By device, CPU or CUDA0: operators such as ROPE, or MUL_MAT:q5_K where only that type is concerned.
    operators: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether code is changed outside the GPUs' back ends and the files of single architectures and types.
    shared_host_code: bool = False
    several_gpus: bool = False  # whether code that spreads a model over several GPUs is changed
    switches: frozenset[str] = frozenset()  # the variables that the series' own lines read with getenv
