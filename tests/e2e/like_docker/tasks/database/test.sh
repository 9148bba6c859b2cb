sqlite3 "$DB" 'PRAGMA journal_mode; PRAGMA integrity_check; SELECT * FROM orders'
test "$(sqlite3 "$DB" 'SELECT sum(total) FROM orders')" = 15
