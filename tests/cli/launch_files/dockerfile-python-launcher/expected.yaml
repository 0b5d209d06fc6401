from: [Dockerfile]
error: nothing-to-adopt
mentions: [python3]
