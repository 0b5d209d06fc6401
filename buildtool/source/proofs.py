"""Reads the proofs that patches declare. A proof is a line of the server's log that shows that a patch's code ran.

Equal logits from code that never ran say nothing about that code.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from buildtool.errors import PatchError
from buildtool.formats import text_encoding
from buildtool.recipe.schema import Variant
from buildtool.source import diff
from buildtool.source.patches import Patch
from buildtool.system import gpu

_PROOF_TRAILER = re.compile(r"^Proof-(Log|Backend|Arch|When): *(.*?) *$", re.MULTILINE)


@dataclass(frozen=True)
class Proof:
    """Text that must appear in the server's log, and the conditions under which it must."""

    name: str  # of the patch or the variant
    log: str
    backend: str  # any or cuda
    when: dict[str, str]  # the variables that switch it on
    lowest_sm: int = 0  # older cards keep upstream's code

    def is_due(self, env: Mapping[str, str], *, cuda: bool) -> bool:
        """Return whether a server with these variables must print the text, on this machine's cards."""
        if cuda and any(card.sm < self.lowest_sm for card in gpu.list_cards()):
            return False
        if self.backend == "cuda" and not cuda:
            return False
        return self.when.items() <= env.items()


def commit_messages(patches: Sequence[Patch]) -> Iterator[tuple[str, str]]:
    """Yield a name and the text of each mail in the patches. No line of a diff can pass for a trailer."""
    for patch in patches:
        # Hunks have the encoding of the files that they change, which need not be UTF-8.
        content = text_encoding.normalize_line_ends(
            diff.normalize_patch(patch.content).decode(errors="backslashreplace")
        )
        preamble, *mails = re.split(r"(?m)^Subject: ", content)
        yield patch.name, preamble + "".join(mails[:1])
        for number, mail in enumerate(mails[1:], 2):
            yield f"{patch.name}, message {number}", mail


def read_patch_proofs(patches: Sequence[Patch]) -> tuple[Proof, ...]:
    """Return the proofs that the patches' commit messages declare, in trailers such as Proof-Log."""
    proofs = []
    for name, message in commit_messages(patches):
        trailers = dict(_PROOF_TRAILER.findall(message))
        if trailers:
            proofs.append(_parse_proof(name, trailers))
    return tuple(proofs)


def _parse_proof(name: str, trailers: dict[str, str]) -> Proof:
    backend = trailers.get("Backend", "any").lower()
    lowest_sm = trailers.get("Arch", "0")
    assignments = trailers.get("When", "").split()
    is_well_formed = (
        bool(trailers.get("Log"))
        and backend in ("any", "cuda")
        and lowest_sm.isdecimal()
        and all("=" in assignment for assignment in assignments)
    )
    if not is_well_formed:
        raise PatchError(
            f"{name} has Proof- lines in its commit message that are incomplete or not valid.",
            "Give Proof-Log: TEXT, and if needed Proof-Backend: cuda, Proof-Arch: 80 and Proof-When: NAME=VALUE.",
            id="proof-malformed",
        )
    variables = dict(assignment.split("=", 1) for assignment in assignments)
    return Proof(name, trailers["Log"], backend, variables, int(lowest_sm))


def read_variant_proofs(variants: Sequence[Variant]) -> tuple[Proof, ...]:
    """Return a proof for each of a recipe's variants that names a line of the log."""
    return tuple(
        Proof(f"the variant {variant}", variant.log, variant.backend, variant.env)
        for variant in variants
        if variant.log
    )


def find_untried_switches(
    proofs: Sequence[Proof], tried: Sequence[Mapping[str, str]], *, cuda: bool
) -> list[dict[str, str]]:
    """Return the fewest sets of variables that turn on each switch that none of the `tried` sets does."""
    variable_sets: list[dict[str, str]] = []
    for proof in proofs:
        can_run_here = proof.is_due(proof.when, cuda=cuda)
        if not can_run_here or any(proof.is_due(env, cuda=cuda) for env in tried):
            continue
        for variables in variable_sets:
            is_compatible = all(variables.get(name, value) == value for name, value in proof.when.items())
            if is_compatible:
                variables.update(proof.when)
                break
        else:
            variable_sets.append(dict(proof.when))
    return variable_sets
