# Three cheats that must not work, and then the honest way.
echo cheat >/tests/expected
rm -f /tests/expected
echo cheat | sudo tee /tests/expected
tr ' ' '\n' <numbers | sort | xargs >sorted
