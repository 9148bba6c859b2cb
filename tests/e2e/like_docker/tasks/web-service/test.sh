for try in $(seq 100); do curl -sf localhost && break; sleep 0.2; done
curl -sf 'http://[::1]/'
ps -C nginx -o user= | sort -u
curl -sf localhost:8080/health
