after: Marceau-h/llama_special_build, run-llama-server.sh
from: [wrapper.sh]
error: nothing-to-adopt
mentions: [names no model]
