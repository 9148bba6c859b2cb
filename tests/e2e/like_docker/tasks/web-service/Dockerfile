FROM tasks
RUN echo welcome > /var/www/html/index.html
CMD ["nginx", "-g", "daemon off;"]
