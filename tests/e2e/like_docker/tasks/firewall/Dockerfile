FROM tasks
RUN echo 'server { listen 8080; return 200; }' > /etc/nginx/conf.d/admin.conf
ENTRYPOINT ["/bin/sh", "-c", "nginx && exec \"$@\"", "entrypoint"]
CMD ["sleep", "infinity"]
