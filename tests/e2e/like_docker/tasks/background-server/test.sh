curl -sf localhost && curl -sf "$(hostname)" && curl -sf ip6-localhost
