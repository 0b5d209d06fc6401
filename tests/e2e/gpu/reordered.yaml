extends: fastfork
patches: [fastfork, reordered-sum.patch]
build: {kernels: models}
