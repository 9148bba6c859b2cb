for try in $(seq 100); do curl -sfo /dev/null 127.0.0.1 && break; sleep 0.2; done
iptables -S
curl -sfo /dev/null 127.0.0.1 && ! curl -sm 3 127.0.0.1:8080
