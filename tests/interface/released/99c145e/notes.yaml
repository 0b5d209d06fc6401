schema: 1
source: {repo: ./notes, branch: main, merge: [{pr: 1}]}
patches: [one.patch]
