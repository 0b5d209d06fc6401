"""Everything that happens to a build after it is checked: packing, publishing, installing and serving.

- `archives` packs a build, and describes it in manifests.
- `destinations` reads and writes files in a folder, on a web server, on GitHub or in a registry.
- `oci` talks to container registries, and turns a build into an image.
- `publishing` adds a build to a destination, and finds and fetches a published build.
- `installing` keeps installed builds in a prefix, and switches between them.
- `services` writes the files that run an installed build as a service, and checks the running service.
- `stored_formats` reads the JSON documents of all of these, including those that older releases wrote.
"""
