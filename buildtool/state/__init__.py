"""The state folder and what is kept in it: its paths, locks, checksums, backups and JSON documents."""
