after: TopKech/dots, run-llama-server.sh
from: [router.sh]
error: nothing-to-adopt
mentions: [HERE/etc/catalogue.ini, give it too]
