"""Container registries: their addresses, logins and API, and the images that are made of builds."""
