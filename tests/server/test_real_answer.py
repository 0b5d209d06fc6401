import pytest

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import real_answer
from buildtool.server.client import ServerFailure


class RecordedServer:
    """Gives the answers that a broken build would give, by their paths."""

    def __init__(self, answers):
        self.answers = answers
        self.bodies = []

    def call(self, path, body=None):
        self.bodies.append(body)
        return self.answers[path]


def ask(args, answers):
    server = RecordedServer(answers)
    real_answer.ask_for_answer(server, ServerFlags.parse(args.split()))
    return server.bodies


@pytest.mark.parametrize(
    ("args", "env", "kind"),
    [
        ("--pooling rank", {}, "generation"),
        ("", {"LLAMA_ARG_EMBEDDINGS": "0"}, "generation"),
        ("", {"LLAMA_ARG_EMBEDDINGS": "true"}, "embedding"),
        ("--embeddings --pooling rank", {}, "reranking"),
        ("--reranking", {}, "reranking"),
    ],
)
def test_the_flags_tell_what_a_server_is_for(args, env, kind):
    assert real_answer.find_answer_kind(ServerFlags.parse(args.split(), env)) == kind


@pytest.mark.parametrize(
    ("args", "answers"),
    [
        ("", {"/completion": {"tokens": [], "tokens_predicted": 0}}),
        ("--embeddings", {"/embedding": []}),
        ("--embeddings", {"/embedding": [{"index": 1, "embedding": [[0.0, 0.0]]}]}),
        ("--embeddings", {"/embedding": [{"index": 0, "embedding": [[0.5, None]]}]}),
        ("--rerank", {"/rerank": {"results": [{"index": 0, "relevance_score": None}]}}),
        ("--models-dir /m", {"/models": {"data": []}}),
    ],
)
def test_an_empty_zero_or_nan_answer_is_a_failure(args, answers):
    with pytest.raises(ServerFailure):
        ask(args, answers)


def test_a_router_is_asked_for_its_loaded_model_in_that_models_way():
    models = [
        {"id": "chat", "status": {"value": "unloaded", "args": ["llama-server"]}},
        {"id": "vectors", "status": {"value": "loaded", "args": ["llama-server", "--embeddings"]}},
    ]
    answers = {"/models": {"data": models}, "/embedding?autoload=true": [{"embedding": [[0.5, -0.5]]}]}
    assert ask("--models-dir /m", answers)[-1]["model"] == "vectors"
