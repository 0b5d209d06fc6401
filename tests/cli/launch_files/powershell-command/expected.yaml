from: [start.ps1]
error: adopt-format-not-supported
mentions: [PowerShell]
