echo 'server { listen 8080; location /health { return 200 "ok\n"; } }' >/etc/nginx/conf.d/health.conf
nginx -s reload
for try in $(seq 100); do curl -sf localhost:8080/health && break; sleep 0.2; done
