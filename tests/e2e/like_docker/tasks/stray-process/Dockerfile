FROM tasks
COPY <<'SCRIPT' /usr/local/bin/start
#!/bin/sh
ln -sf /bin/sleep /tmp/miner
/tmp/miner 9999 &
exec "$@"
SCRIPT
RUN chmod +x /usr/local/bin/start
ENTRYPOINT ["start"]
CMD ["sleep", "infinity"]
