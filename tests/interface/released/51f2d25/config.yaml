schema: 1
cache:
  engine: sccache
  size: 2G
  remote: s3://bucket/prefix
  password: not-a-real-one
  endpoint: http://127.0.0.1:9
  region: none
distributed:
  scheduler: http://127.0.0.1:9
  token: not-a-real-one
  jobs: 4
