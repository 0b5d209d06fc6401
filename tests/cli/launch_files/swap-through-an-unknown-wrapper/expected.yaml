after: MykolaBilyi/local-llm-service, llama-swap.yaml
from: [swap.yaml]
error: nothing-to-adopt
mentions: [llama-in-a-box]
