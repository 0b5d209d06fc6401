"""The formats of stored manifests, indexes and installs, and the one reader that they all go through.

Each format only adds to the one before it, so older documents are read as they are, and get today's number when
they are next written. An older buildtool refuses a higher number, and changes nothing.

- An index of format 1 has one entry for each build, with no `release` and no `published`.
- install.json and update.json of format 1 name builds, where format 2 names releases.
- A release manifest of format 1 has no projector among its models. One that needs none is still written in that
  format, so that an older buildtool can install its archive.

Release 0.1.0 wrote fewer keys under the same numbers. The models read an absent key as its default and leave it
out again when they write, because an archive's name and checksums depend on the exact content of its manifests.

- Its release manifests have no `date`. They have no `cases` either, so their evidence is matched with their
  profiles by `PublishedChecks.unchecked_profiles`.
- Its index entries have no `planned`, `completed`, `date`, `patches` or `models`.
- Its build manifests have no `lowest_sm` in their proofs; see `proof_to_json`.
"""

import json
from dataclasses import asdict
from typing import TypeVar

from pydantic import ValidationError

from buildtool.errors import NotTextError, PublishError
from buildtool.formats import text_encoding
from buildtool.formats.document import Document, Json
from buildtool.source.proofs import Proof
from buildtool.state import versioned

BUILD_MANIFEST_FORMAT = 1  # manifest.json in an archive
RELEASE_MANIFEST_FORMAT = 2  # NAME.manifest.json beside it
INDEX_FORMAT = 2  # index.json in a destination
BASE_PIN_FORMAT = 1  # base.json in a registry
INSTALL_FORMAT = 2  # install.json in a prefix
UPDATE_FORMAT = 2  # update.json in a prefix, and in each of its services
SERVICE_FORMAT = 1  # service.json in a service's launch

# The id of the error for a document that a later buildtool wrote, which must never be taken for a damaged one.
LATER_FORMAT_ID = "unsupported-format"

MAX_DOCUMENT_BYTES = 64 * 2**20

_REFETCH_HINT = "Fetch it again, or publish it again."

_Model = TypeVar("_Model", bound=Document)


def parse_document(content: bytes, what: str, model: type[_Model], newest_format: int) -> _Model:
    """Return a stored JSON document as an instance of `model`. `what` names the document in errors.

    Raises `PublishError` if the document is damaged, comes from another program, or has a later format.
    """
    try:
        json_text = text_encoding.decode_text(content, what)
        document = json.loads(json_text)
    except NotTextError as error:
        raise PublishError(error.message, _REFETCH_HINT, id="release-document-not-text") from error
    except (ValueError, RecursionError) as error:
        raise PublishError(
            f"{what} is not JSON: {error}.", _REFETCH_HINT, id="release-document-not-json"
        ) from error
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise PublishError(
            f"{what} was not written by buildtool.",
            "Check the path or address, or use another folder.",
            id="release-document-foreign",
        )
    versioned.require_readable_format(document["format"], newest_format, what, PublishError)
    try:
        return model.model_validate_json(json_text, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        key_path = ".".join(map(str, problem["loc"]))
        raise PublishError(
            f"{what} is damaged: {key_path}: {problem['msg']}.", _REFETCH_HINT, id="release-document-damaged"
        ) from error


def proof_to_json(proof: Proof) -> Json:
    """Return a proof as a build manifest holds it.

    A `lowest_sm` of 0 is left out, so that a build from release 0.1.0 keeps its name and its archive's bytes.
    """
    return {key: value for key, value in asdict(proof).items() if value != 0}
