from: [models.ini]
error: invalid-presets-file
mentions: [line 3]
