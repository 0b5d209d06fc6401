from: [install.sh]
error: nothing-to-adopt
mentions: [from line 2]
