python3 -m http.server --bind :: 80 &
for try in $(seq 600); do curl -sf localhost && break; sleep 0.2; done
