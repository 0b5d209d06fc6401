"""The scenario `vocabulary`, on real llama.cpp with tiny models."""

import pytest

from buildtool.models import model_store
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags
from buildtool.server.profile import ServerProfile
from buildtool.server.tap import TapCapture
from buildtool.targets import resolve
from buildtool.targets.project_loading import open_project
from buildtool.verify.cases import api_scenarios
from buildtool.verify.cases.record_replay import RecordingWorkload
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.runners.server_run import run_case


@pytest.mark.parametrize(
    ("fixture", "not_shown"),
    [("tiny_hybrid+vocab=140000", None), ("tiny_hybrid", "the samplers chose no id past 65,535")],
)
def test_the_scenario_counts_only_if_a_wide_id_is_chosen(tmp_path, fixture, not_shown):
    upstream = resolve.resolve(open_project("upstream", arch=("cpu",)))
    target = model_store.obtain_named_model(f"fixture:{fixture}")
    profile = ServerProfile("tiny", target).overridden_by(ServerFlags.parse(["-c", "512", "-t", "1"]))
    overrides = flags.ACCESS_AND_LOGGING_OVERRIDES + flags.SCENARIO_OVERRIDES
    case = ServerCase(profile, RecordingWorkload([api_scenarios.VOCABULARY]), overrides)
    (played,) = run_case(upstream, case, TapCapture(tmp_path / "rows"), 60).played_scenarios
    assert played.not_shown == not_shown
