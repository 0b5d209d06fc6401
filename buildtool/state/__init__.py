"""The state folder and what is kept in it: its paths, locks, checksums, backups and JSON documents.

Damage is mended by the next run that needs the entry:

- A build, chat page, model, toolkit or workspace no longer matches its seal in seals/, and is made or fetched
  again. Toolkits and models that 0.1.0 stored have no seal, and neither has a workspace whose build was killed.
- Git can't read its store. The whole pinned commits stay, the rest is fetched again, and the command starts over.
- A stored outcome, run or memo doesn't parse, and is computed again.
- The record of a difference is restored from its spare copy.
"""
