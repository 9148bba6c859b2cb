sed -i 's/int \*n = 0;/int m, *n = \&m;/' main.c
