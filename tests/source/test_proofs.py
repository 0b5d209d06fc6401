from types import SimpleNamespace

import pytest

from buildtool.errors import PatchError
from buildtool.source import proofs
from buildtool.system import gpu


def declare(trailers):
    patch = SimpleNamespace(name="fast.patch", content=f"Go fast\n\nProof-Log: fast\n{trailers}\n".encode())
    (proof,) = proofs.read_patch_proofs([patch])
    return proof


@pytest.mark.parametrize(("sms", "due"), [([75], False), ([80], True), ([120], True), ([86, 75], False)])
def test_a_proof_is_not_due_on_a_card_below_its_arch(monkeypatch, sms, due):
    monkeypatch.setattr(gpu, "list_cards", lambda: tuple(gpu.Card("Card", sm, "580", 13) for sm in sms))
    assert declare("Proof-Backend: cuda\nProof-Arch: 80").is_due({}, cuda=True) == due
    assert declare("Proof-Backend: cuda").is_due({}, cuda=True)


def test_an_arch_that_is_no_number_is_refused():
    with pytest.raises(PatchError, check=lambda error: error.id == "proof-malformed"):
        declare("Proof-Arch: Ampere")
