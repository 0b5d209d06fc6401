"""Writing the files that run an installed build as a service, and controlling and checking that service."""
