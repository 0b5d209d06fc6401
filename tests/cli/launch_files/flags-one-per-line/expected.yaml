from: [flags.txt]
models:
  badger: {path: ~/gguf/badger.gguf}
profiles:
  default:
    target: badger
    args: --ctx-size 65536 -ctk q4_0 -ctv q4_0 --chat-template-file HERE/templates/plain.jinja
mentions: [-ctr]
