from: [backend.sh]
error: script-branches-undecided
mentions: [PICK_LORA, "backend.sh, line 6"]
