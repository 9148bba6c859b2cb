pkill -9 -x miner
sleep 1
