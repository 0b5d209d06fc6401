import pytest

from buildtool.errors import UsageError
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags

HELP = """\
-np,   --parallel N                     number of slots
                                        -1 = auto
-fit,  --fit [on|off]                   fit
--draft, --draft-max N                  the argument has been removed. use another
--warmup, --no-warmup                   warm up
"""


def test_known_flags_leave_out_removed_ones():
    known = flags.parse_help(HELP)
    assert set(known) == {"-np", "--parallel", "-fit", "--fit", "--warmup", "--no-warmup"}
    assert known["-np"] == flags.KnownFlag(("-np", "--parallel"), takes_value=True)
    assert known["--warmup"] == flags.KnownFlag(("--warmup", "--no-warmup"), takes_value=False)


def test_overrides_keep_every_other_flag():
    args = ["-np", "-1", "-c", "9", "--backend_sampling", "--fit", "-fa", "on", "--cache-ram", "5", "--odd"]
    result = list(
        flags.apply_overrides(ServerFlags.parse(args), flags.PARITY_OVERRIDES, flags.parse_help(HELP)).args
    )
    assert result == ["-c", "9", "-fa", "on", "--odd", "--parallel", "1", "--fit", "off"]


OLDER = """\
  -v,    --verbose                print more
         --fit                    fit
         --draft-max, --draft N   tokens to draft
                                  --not-a-flag
  -mtp, --multi-token-prediction  draft with the head
"""


def test_a_fork_gets_its_own_spelling_and_no_value_for_a_switch():
    knows = flags.parse_help(OLDER)
    assert "--not-a-flag" not in knows
    given = ServerFlags.parse(["--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--fit", "-c", "9"])
    spelled = flags.respell_for_binary(flags.apply_overrides(given, flags.PARITY_OVERRIDES, knows), knows)
    assert spelled.args == ("--multi-token-prediction", "--draft-max", "3", "-c", "9")
    assert spelled.speculation_types == ("draft-mtp",)
    assert flags.respell_for_binary(given, flags.parse_help(HELP)) == given


def test_a_model_among_the_flags_is_refused():
    with pytest.raises(UsageError, match="-md"):
        ServerFlags.parse(["-md", "draft.gguf"]).validate()
