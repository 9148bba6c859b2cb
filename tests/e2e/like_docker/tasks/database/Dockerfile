FROM tasks
ENV DB=/var/lib/shop/shop.db
RUN mkdir /var/lib/shop && sqlite3 "$DB" <<SQL
PRAGMA journal_mode = WAL;
CREATE TABLE orders (id INTEGER, total INTEGER);
INSERT INTO orders VALUES (1, 10), (1, 10), (2, 5);
SQL
RUN chown -R www-data /var/lib/shop
USER www-data
