after: m1ch4ls/slm, run-llama-server.sh
from: [all-in-one.sh]
error: script-branches-undecided
mentions: [line 9, line 31]
