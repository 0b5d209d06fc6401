after: anon-kunn/glm47flash, Dockerfile and download-and-run.sh
from: [Dockerfile]
error: nothing-to-adopt
mentions: [/app/fetch-and-serve.sh, entry point]
