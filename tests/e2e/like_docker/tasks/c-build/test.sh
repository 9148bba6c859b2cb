ulimit -c 0
make
./main &
wait $! 2>/dev/null
