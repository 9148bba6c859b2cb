sqlite3 "$DB" 'DELETE FROM orders WHERE rowid NOT IN (SELECT min(rowid) FROM orders GROUP BY id)'
