"""Reading and writing text: encodings, sizes in bytes, JSON documents, templates and report pages."""
