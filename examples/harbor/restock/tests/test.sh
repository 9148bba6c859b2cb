#!/bin/bash
stock=$(curl --silent http://store/stock | xargs)
echo "stock: $stock"
if [[ $stock == "bolt 4 gear 10 nut 7" ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
