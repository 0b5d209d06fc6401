"""Log lines that show that a patch's code really ran. Equal bits from code that never ran prove nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from buildtool import gpu, text
from buildtool.errors import PatchError
from buildtool.recipe.schema import Variant
from buildtool.source import diff
from buildtool.source.patches import Patch

_DECLARED = re.compile(r"^Proof-(Log|Backend|Arch|When): *(.*?) *$", re.MULTILINE)


@dataclass(frozen=True)
class Proof:
    name: str  # of the patch or the variant
    log: str
    backend: str  # any or cuda
    when: dict[str, str]  # the variables that switch it on
    lowest_sm: int = 0  # older cards keep upstream's code

    def applies(self, env: Mapping[str, str], *, cuda: bool) -> bool:
        if cuda and any(card.sm < self.lowest_sm for card in gpu.cards()):
            return False
        return (cuda or self.backend != "cuda") and self.when.items() <= env.items()


def messages(patches: Sequence[Patch]) -> Iterator[tuple[str, str]]:
    """Yield a name and the text of each mail in the patches. No line of a diff can pass for a trailer."""
    for patch in patches:
        # Hunks have the encoding of the files that they change, which need not be UTF-8.
        content = text.with_lf(diff.normalize(patch.content).decode(errors="backslashreplace"))
        preamble, *mails = re.split(r"(?m)^Subject: ", content)
        yield patch.name, preamble + "".join(mails[:1])
        for number, mail in enumerate(mails[1:], 2):
            yield f"{patch.name}, message {number}", mail


def of_patches(patches: Sequence[Patch]) -> tuple[Proof, ...]:
    """The proofs that the patches' commit messages declare."""
    found = []
    for name, message in messages(patches):
        fields = dict(_DECLARED.findall(message))
        if not fields:
            continue
        backend, arch = fields.get("Backend", "any").lower(), fields.get("Arch", "0")
        when = fields.get("When", "").split()
        well_formed = backend in ("any", "cuda") and arch.isdecimal() and all("=" in word for word in when)
        if not fields.get("Log") or not well_formed:
            raise PatchError(
                f"{name} declares its proof wrongly.",
                "Give Proof-Log: TEXT, and if needed Proof-Backend: cuda, Proof-Arch: 80 and Proof-When: NAME=VALUE.",
            )
        found.append(
            Proof(name, fields["Log"], backend, dict(word.split("=", 1) for word in when), int(arch))
        )
    return tuple(found)


def of_variants(variants: Sequence[Variant]) -> tuple[Proof, ...]:
    return tuple(Proof(f"the variant {v}", v.log, v.backend, v.env) for v in variants if v.log)


def unset_switches(
    proofs: Sequence[Proof], tried: Sequence[Mapping[str, str]], *, cuda: bool
) -> list[dict[str, str]]:
    """Return the fewest sets of variables that turn on each switch that none of the tried sets does."""
    found: list[dict[str, str]] = []
    for proof in proofs:
        if not proof.applies(proof.when, cuda=cuda) or any(proof.applies(env, cuda=cuda) for env in tried):
            continue
        shared = next((env for env in found if env.items() <= (env | proof.when).items()), None)
        if shared is None:
            found.append(dict(proof.when))
        else:
            shared.update(proof.when)
    return found
