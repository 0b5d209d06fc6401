schema: 1
source: {repo: ./notes, branch: main}
patches: [one.patch]
