sed -i 's|net // RATE|net * RATE // 100|' tax.py
