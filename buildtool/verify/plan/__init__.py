"""The plan lists every case of a check before any case runs. Nothing in this package reads a clock.

A plan has each profile's basic case, then the added cases, and then the scenarios of the user's profiles. Profiles
with a changed architecture or tensor type go first. A case's id digests the arch, the models and other files by
hash, the flags, the variant, the requests, and the cases before it on the same server.

Work is spared only where that can't change the verdict. If both arms are the same files, only the smoke test, the
basic case and the variants run. A variant is not applicable to a server that never asked `getenv` for its
variables, but the basic case of the user's own profiles runs in every variant. Servers of thin models and of models
under 1 GiB run side by side, with their flags unchanged.

An added profile is left out if the reference can't serve it or doesn't repeat itself there, and so is an operator
whose tests the reference doesn't repeat. Operators' outputs are compared by a 64-bit digest. A unit test shows a
difference only if the candidate fails it twice and the reference passes it twice. A test that the series changes is
left out.
"""
