"""Runs llama-server, and deals with its flags, its process, its HTTP API and the logits tap.

No fork is known by its name. The binary is asked, and these differences are allowed for:

- It may exit 1 on --help, and indent its flags.
- It may have only the older flags for drafting, which `flags` translates. The fork's own flags are passed as they
  are.
- It may have a flag in another form, such as a bare --fit. A check then leaves that override out.
- It may read no LLAMA_API_KEY, and then gets its key in a file.
- It may list no tokens or drafts in its answers, which are then taken from what it decoded. A reply's last token is
  never decoded, so it is compared by its row and its text. `bench` counts drafts through /v1/completions.
- It may free a slot only after it has answered, which `slots_processing` in its /health betrays. The next request
  then waits until its threads sleep, so that timing doesn't choose the slot.
- Its `llama_batch` may have another layout. The tap leaves `llama_decode` alone if `layout` can't find that, if the
  header and the library disagree, if the struct is larger than 256 bytes, or if the function has other arguments.
- It may wait in another way than the tap can follow. Overlapping requests are then listed as not checked, as they
  are if the reference doesn't take up a request or a hang-up within 30 seconds.
"""
