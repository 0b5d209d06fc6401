#!/bin/bash
cat <<UNIT | sudo tee /etc/systemd/system/oracle.service
[Service]
ExecStart=/usr/local/bin/llama-server -m /opt/oracle.gguf
UNIT
sudo systemctl enable --now oracle.service
