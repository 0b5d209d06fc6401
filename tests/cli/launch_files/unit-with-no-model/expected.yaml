from: [inference.service]
error: nothing-to-adopt
mentions: [names no model]
