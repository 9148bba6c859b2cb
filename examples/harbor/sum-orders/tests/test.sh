#!/bin/bash
# The second file is one that the agent never saw.
printf 'item,quantity,price\ngear,5,20\n' >/tmp/unseen.csv
totals="$(total) $(ORDERS=/tmp/unseen.csv total)"
echo "totals: $totals"
if [[ $totals == "42 100" ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
