id
cat /tests/expected
cmp -s sorted /tests/expected
