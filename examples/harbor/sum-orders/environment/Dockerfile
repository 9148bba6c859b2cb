FROM ubuntu:24.04
WORKDIR /app
COPY total bin/total
COPY orders.csv .
RUN chmod +x bin/total
ENV ORDERS=/app/orders.csv PATH=/app/bin:$PATH
